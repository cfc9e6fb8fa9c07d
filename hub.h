#pragma once

// Pretrained models in Hugging Face folders. A program that includes this links `lockstep::hub`.

#include <lockstep/hub/config.h>
#include <lockstep/hub/generation.h>
#include <lockstep/hub/lora.h>
#include <lockstep/hub/texts.h>
#include <lockstep/hub/tokenizer.h>
#include <lockstep/hub/weights.h>
#include <lockstep/lockstep.h>
