# What find_package(fusemm) finds: the public headers, and the libraries fusemm::fusemm and fusemm::shared.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/fusemm)
write_basic_package_version_file(fusemm-config-version.cmake COMPATIBILITY SameMajorVersion)

install(TARGETS fusemm fusemm_shared EXPORT fusemm-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/fusemm TYPE INCLUDE)
install(EXPORT fusemm-targets NAMESPACE fusemm:: DESTINATION ${package_folder})
install(FILES cmake/fusemm-config.cmake ${PROJECT_BINARY_DIR}/fusemm-config-version.cmake
        DESTINATION ${package_folder})
