# The notices of the libraries that are compiled in. Each is copied from the files of the version that the build
# uses, and installed beside the library, or inside the Python package.
include(GNUInstallDirs)

# For each library: its main header, and then its names among the packages of Linux distributions.
set(fusemm_library_CLI11 CLI/CLI.hpp libcli11-dev cli11 cli11-devel)
set(fusemm_library_dlpack dlpack/dlpack.h libdlpack-dev dlpack dlpack-devel)
set(fusemm_library_fmt fmt/format.h libfmt-dev fmt)
set(fusemm_library_nlohmann_json nlohmann/json.hpp nlohmann-json3-dev nlohmann-json json-devel)
set(fusemm_library_xsimd xsimd/xsimd.hpp libxsimd-dev xsimd xsimd-devel)
set(fusemm_library_xxhash xxhash.h libxxhash-dev xxhash xxhash-libs)

function(fusemm_install_notice name text)
  set(notice ${PROJECT_BINARY_DIR}/notices/${name}.txt)
  file(WRITE ${notice} "${text}")
  if(SKBUILD)
    install(FILES ${notice} DESTINATION fusemm/notices COMPONENT python)
  else()
    install(FILES ${notice} DESTINATION ${CMAKE_INSTALL_DATAROOTDIR}/doc/fusemm/notices)
  endif()
endfunction()

# The files that match the patterns, one after another.
function(fusemm_read_licenses text_variable)
  file(GLOB files LIST_DIRECTORIES false ${ARGN})
  set(all "")
  foreach(file IN LISTS files)
    file(READ ${file} text)
    string(APPEND all "${text}")
    # A Debian package only refers to a long licence, such as Apache's, which asks to be copied whole.
    if(text MATCHES "\nFiles: \\*\n([^\n]+\n)*License: ([^\n]+)")
      file(GLOB common LIST_DIRECTORIES false "/usr/share/common-licenses/${CMAKE_MATCH_2}")
      if(common)
        file(READ ${common} text)
        string(APPEND all "${text}")
      endif()
    endif()
  endforeach()
  set(${text_variable} "${all}" PARENT_SCOPE)
endfunction()

# All that a header has before its first directive.
function(fusemm_read_opening_comment text_variable header)
  file(READ ${header} text)
  string(FIND "${text}" "\n#" end)
  string(SUBSTRING "${text}" 0 ${end} text)
  set(${text_variable} "${text}\n" PARENT_SCOPE)
endfunction()

# From the licence files that match the patterns after `header`. Some packages, such as conda's, install none.
function(fusemm_add_notice name header)
  fusemm_read_licenses(text ${ARGN})
  if(text STREQUAL "")
    message(WARNING "Found no licence file of ${name}, so its notice may be incomplete. "
                    "Before you distribute this build, add that file to it.")
    if(EXISTS ${header})
      fusemm_read_opening_comment(text ${header})
    endif()
  endif()
  fusemm_install_notice(${name} "${text}")
endfunction()

function(fusemm_add_download_notice name source)
  list(GET fusemm_library_${name} 0 header)
  fusemm_add_notice(${name} ${source}/include/${header} ${source}/LICENSE*)
endfunction()

function(fusemm_add_system_notice name include_folder)
  set(packages ${fusemm_library_${name}})
  list(POP_FRONT packages header)
  set(share ${include_folder}/../share)
  set(patterns "")
  foreach(package IN LISTS packages)
    list(APPEND patterns ${share}/doc/${package}/copyright ${share}/licenses/${package}/*)
  endforeach()
  fusemm_add_notice(${name} ${include_folder}/${header} ${patterns})
endfunction()

# `folder` is nanobind's Python package. It bundles robin-map, whose licence is only in its headers.
function(fusemm_add_nanobind_notices folder)
  fusemm_add_notice(nanobind ${folder}/include/nanobind/nanobind.h ${folder}-*.dist-info/licenses/*)
  if(EXISTS ${folder}/ext/robin_map/include)
    fusemm_read_opening_comment(text ${folder}/ext/robin_map/include/tsl/robin_map.h)
    fusemm_install_notice(robin_map "${text}")
  endif()
endfunction()
