# Writes OUTPUT, a C file with the array that HEADER declares: TYPE NAME[], which holds the text of
# each of SOURCES, and its path from BASE, or for a file elsewhere just its name.
set(text "#include \"${HEADER}\"\n\nconst ${TYPE} ${NAME}[] = {\n")
foreach(source ${SOURCES})
  file(RELATIVE_PATH name ${BASE} ${source})
  string(REGEX REPLACE "^\\.\\./.*/" "" name ${name})
  file(READ ${source} bytes HEX)
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes "${bytes}")
  string(APPEND text "    {\"${name}\", \"${bytes}\"},\n")
endforeach()
file(WRITE ${OUTPUT} "${text}    {0, 0},\n};\n")
