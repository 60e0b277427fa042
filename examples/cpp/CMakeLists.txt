# A project of its own: configure it with -DCMAKE_PREFIX_PATH=<where fusemm is installed>.
cmake_minimum_required(VERSION 3.22)
project(fusemm_example LANGUAGES CXX)

find_package(fusemm REQUIRED)

add_executable(layer layer.cpp)
target_link_libraries(layer PRIVATE fusemm::fusemm)

add_executable(decode decode.cpp)
target_link_libraries(decode PRIVATE fusemm::shared)
