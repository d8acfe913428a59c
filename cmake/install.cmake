# What `make install` and the packages hold. Nothing names the prefix, so the tree can be moved.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

install(TARGETS millrace_program)
install(TARGETS millrace EXPORT millrace INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE)
install(DIRECTORY docs/ TYPE DOC)
install(FILES LICENSE ${MARKED_NOTICE} TYPE DOC)
install(FILES packaging/millrace.service DESTINATION lib/systemd/system) # never lib64

set(cmake_folder ${CMAKE_INSTALL_LIBDIR}/cmake/millrace)
install(EXPORT millrace NAMESPACE millrace:: FILE millraceConfig.cmake DESTINATION ${cmake_folder})
write_basic_package_version_file(millraceConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/millraceConfigVersion.cmake DESTINATION ${cmake_folder})

file(RELATIVE_PATH pkgconfig_to_include
  ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(packaging/millrace.pc.in millrace.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/millrace.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

install(FILES packaging/completion.bash RENAME millrace
  DESTINATION ${CMAKE_INSTALL_DATADIR}/bash-completion/completions)

if(NOT CMAKE_CROSSCOMPILING AND NOT MILLRACE_SANITIZE) # the page is made by running the program
  add_custom_command(OUTPUT millrace.1
    COMMAND ${PROJECT_SOURCE_DIR}/packaging/write-manual.sh $<TARGET_FILE:millrace_program> millrace.1
    DEPENDS millrace_program packaging/write-manual.sh VERBATIM)
  add_custom_target(manual ALL DEPENDS millrace.1)
  install(FILES ${PROJECT_BINARY_DIR}/millrace.1 DESTINATION ${CMAKE_INSTALL_MANDIR}/man1)
endif()
