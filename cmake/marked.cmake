# The chat page's Markdown parser, marked, which the program embeds from the system's package.
# Sets MARKED_SCRIPT, and MARKED_NOTICE to its licence for the packages to carry.
find_file(MILLRACE_MARKED marked.min.js PATHS /usr/share/javascript/marked NO_DEFAULT_PATH
  DOC "marked's build for browsers")
find_file(MILLRACE_MARKED_LICENSE copyright PATHS /usr/share/doc/libjs-marked NO_DEFAULT_PATH
  DOC "The licence of MILLRACE_MARKED")

set(MARKED_SCRIPT ${PROJECT_BINARY_DIR}/marked/marked.js)
if(MILLRACE_MARKED AND MILLRACE_MARKED_LICENSE)
  set(MARKED_NOTICE ${PROJECT_BINARY_DIR}/marked/LICENSE.marked)
  configure_file(${MILLRACE_MARKED} ${MARKED_SCRIPT} COPYONLY)
  configure_file(${MILLRACE_MARKED_LICENSE} ${MARKED_NOTICE} COPYONLY)
else()
  message(WARNING "marked or its licence was not found, so the chat page will show replies as "
    "plain text. Install libjs-marked, or see docs/install.md.")
  file(CONFIGURE OUTPUT ${MARKED_SCRIPT} CONTENT "// This program was built without marked.\n")
endif()
