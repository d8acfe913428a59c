# Writes OUTPUT, a C file with mr_build_id: VERSION, and a digest of the SOURCES. The library and the
# program share it, which the linker's build id would not give.
foreach(source ${SOURCES})
  file(SHA256 ${source} digest)
  string(APPEND digests ${digest})
endforeach()
string(SHA256 digest "${digests}")
string(SUBSTRING ${digest} 0 16 digest)
file(WRITE ${OUTPUT} "const char mr_build_id[] = \"${VERSION}+${digest}\";\n")
