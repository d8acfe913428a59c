# Writes OUTPUT, a C file with the array that HEADER declares: TYPE NAME[], which holds the name and
# text of each of SOURCES.
set(text "#include \"${HEADER}\"\n\nconst ${TYPE} ${NAME}[] = {\n")
foreach(source ${SOURCES})
  get_filename_component(name ${source} NAME)
  file(READ ${source} bytes HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
  string(APPEND text "    {\"${name}\", \"${bytes}\"},\n")
endforeach()
file(WRITE ${OUTPUT} "${text}    {0, 0},\n};\n")
