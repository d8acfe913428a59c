# Writes OUTPUT, a C file that holds the name and text of each of SOURCES.
set(text "#include \"backend/cuda/sources.h\"\n\nconst mr_kernel_source mr_kernel_sources[] = {\n")
foreach(source ${SOURCES})
  get_filename_component(name ${source} NAME)
  file(READ ${source} bytes HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
  string(APPEND text "    {\"${name}\", \"${bytes}\"},\n")
endforeach()
file(WRITE ${OUTPUT} "${text}    {0, 0},\n};\n")
