lockstep_add_model(language_model blocks.cc folder.cc gpt2.cc llama.cc model.cc)

add_executable(language_model main.cc)
target_link_libraries(language_model PRIVATE language_model_objects samples_fine_tuning)
