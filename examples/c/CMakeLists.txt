# A project of its own: configure it with -DCMAKE_PREFIX_PATH=<where fusemm is installed>.
cmake_minimum_required(VERSION 3.22)
project(fusemm_c_example LANGUAGES C)

find_package(fusemm REQUIRED)

foreach(program dense layers)
  add_executable(${program} ${program}.c)
  target_link_libraries(${program} PRIVATE fusemm::shared)
endforeach()
