# Only the static library needs these, and a project without C++ can link only the shared one.
if(CMAKE_CXX_COMPILER_LOADED)
  include(CMakeFindDependencyMacro)
  find_dependency(OpenMP COMPONENTS CXX)
  find_dependency(Threads)
endif()

include(${CMAKE_CURRENT_LIST_DIR}/fusemm-targets.cmake)
