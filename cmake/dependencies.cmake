include(FetchContent)
include(${CMAKE_CURRENT_LIST_DIR}/notices.cmake)
if(POLICY CMP0135)
  cmake_policy(SET CMP0135 NEW)
endif()

# Only the headers of a download are used, never its build files.
function(fusemm_download name repository tag sha256 folder_variable)
  message(STATUS "${name} is not installed: downloading ${tag}")
  FetchContent_Declare(${name} URL https://github.com/${repository}/archive/refs/tags/${tag}.tar.gz
                       URL_HASH SHA256=${sha256} SOURCE_SUBDIR include)
  FetchContent_MakeAvailable(${name})
  FetchContent_GetProperties(${name} SOURCE_DIR source)
  fusemm_add_download_notice(${name} ${source})
  set(${folder_variable} ${source} PARENT_SCOPE)
endfunction()

# Defines `target` for a header-only library: the system's if it has `oldest` or a compatible later version,
# and otherwise a download of `tag`, whose archive must have that hash.
function(fusemm_find_headers package oldest target repository tag sha256)
  find_package(${package} ${oldest} QUIET)
  if(TARGET ${target})
    get_target_property(folders ${target} INTERFACE_INCLUDE_DIRECTORIES)
    fusemm_add_system_notice(${package} ${folders})
    return()
  endif()
  fusemm_download(${package} ${repository} ${tag} ${sha256} source)
  add_library(${target} INTERFACE IMPORTED)
  target_include_directories(${target} INTERFACE ${source}/include)
endfunction()

fusemm_find_headers(fmt 8 fmt::fmt-header-only fmtlib/fmt 9.1.0
                    5dea48d1fcddc3ec571ce2058e13910a0d4a6bab4cc09a809d8b1dd1c88ae6f2)
target_compile_definitions(fmt::fmt-header-only INTERFACE FMT_HEADER_ONLY=1)
fusemm_find_headers(xsimd 8.1 xsimd xtensor-stack/xsimd 8.1.0
                    d52551360d37709675237d2a0418e28f70995b5b7cdad7c674626bcfbbf48328)
fusemm_find_headers(dlpack "" dlpack::dlpack dmlc/dlpack v1.1
                    2e3b94b55825c240cc58e6721e15b449978cbae21a2a4caa23058b0157ee2fb3)
fusemm_find_headers(nlohmann_json 3.9 nlohmann_json::nlohmann_json nlohmann/json v3.11.3
                    0d8ef5af7f9794e3263480193c491549b2ba6cc74bb018906202ada498a79406)

# xxHash installs no package file on most systems, and keeps its header at the top of its tree.
find_path(FUSEMM_XXHASH_DIR xxhash.h)
set(xxhash_folder ${FUSEMM_XXHASH_DIR})
if(xxhash_folder)
  fusemm_add_system_notice(xxhash ${xxhash_folder})
else()
  fusemm_download(xxhash Cyan4973/xxHash v0.8.2 baee0c6afd4f03165de7a4e67988d16f0f2b257b51d0e3cb91909302a26a79c4
                  xxhash_folder)
endif()
add_library(fusemm_xxhash INTERFACE IMPORTED)
target_include_directories(fusemm_xxhash INTERFACE ${xxhash_folder})
