file(GLOB cuda_sources CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.c)
file(GLOB cuda_templates CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/kernels/*)
target_sources(burnish_core PRIVATE ${cuda_sources})
# The assembler embeds the kernel templates as text, for NVRTC.
set_source_files_properties(
  ${CMAKE_CURRENT_LIST_DIR}/templates.c
  PROPERTIES COMPILE_DEFINITIONS BN_TEMPLATE_FOLDER="${CMAKE_CURRENT_LIST_DIR}/kernels/" OBJECT_DEPENDS
                                                                                         "${cuda_templates}")
