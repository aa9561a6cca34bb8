#include "cuda/templates.h"

// clang-format off
#define EMBED(name, file)                               \
  __asm__(".pushsection .rodata\n"                      \
          ".globl bn_" #name "_template\n"              \
          ".hidden bn_" #name "_template\n"             \
          "bn_" #name "_template:\n"                    \
          ".incbin \"" BN_TEMPLATE_FOLDER file "\"\n"   \
          ".byte 0\n"                                   \
          ".popsection");
// clang-format on
BN_TEMPLATES(EMBED)
