find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
target_link_libraries(fusemm PRIVATE OpenMP::OpenMP_CXX Threads::Threads ${CMAKE_DL_LIBS}
                                     $<BUILD_INTERFACE:fusemm_xxhash>)
add_subdirectory(cpu/simd)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
file(GLOB simd_sources cpu/simd/*.cpp)
file(GLOB model_sources */model/*.cpp)
list(REMOVE_ITEM sources ${simd_sources} ${model_sources})
if(SKBUILD) # Nothing in a wheel uses the C interface.
  file(GLOB c_sources c/*.cpp)
  list(REMOVE_ITEM sources ${c_sources})
endif()
target_sources(fusemm PRIVATE ${sources})

# Under CMAKE_UNITY_BUILD, each folder is one translation unit, and all main loops together are one. Local names
# need only be unique within it.
set_target_properties(fusemm PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(source IN LISTS sources)
  file(RELATIVE_PATH name ${CMAKE_CURRENT_SOURCE_DIR} ${source})
  string(REGEX MATCH "^[a-z]+/([a-z]+/)?" folder ${name})
  string(MAKE_C_IDENTIFIER ${folder} folder)
  set_source_files_properties(${source} TARGET_DIRECTORY fusemm PROPERTIES UNITY_GROUP ${folder})
endforeach()

# Optimised in every build type: a replay checks each element that it moves, and tests run hundreds of them.
add_library(fusemm_model OBJECT ${model_sources})
target_include_directories(fusemm_model PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(fusemm_model PRIVATE fusemm_internal)
target_compile_options(fusemm_model PRIVATE ${model_optimization})
target_sources(fusemm PRIVATE $<TARGET_OBJECTS:fusemm_model>)

# What NVRTC compiles is embedded in the library.
file(GLOB_RECURSE headers CONFIGURE_DEPENDS *.cuh gpu/tile/*.hpp)
set(embed ${PROJECT_SOURCE_DIR}/cmake/embed.cmake)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/sources.cpp)
add_custom_command(
  OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} "-DHEADERS=${headers}" -DROOT=${CMAKE_CURRENT_SOURCE_DIR} -DOUTPUT=${embedded} -P ${embed}
  DEPENDS ${headers} ${embed}
  COMMENT "Embedding the device headers"
  VERBATIM)
add_custom_target(fusemm_device_sources DEPENDS ${embedded})
add_dependencies(fusemm fusemm_device_sources)
target_sources(fusemm PRIVATE ${embedded})
