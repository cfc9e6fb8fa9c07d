// What the docs' examples take for granted. It is only ever declared.
#pragma once

#include <iostream>

#include <lockstep/hub.h>

#include "encoder_decoder/tasks.h"

using namespace lockstep;

struct Net : nn::Module {
  Tensor operator()(const Tensor& x) const;
};

struct Block : nn::Module {
  Tensor operator()(const Tensor& x, const Tensor& mask) const;
};

extern Net model, critic, generator, encoder, head;
extern nn::ModuleList<Block> blocks;
extern optim::AdamW opt, optimizer, critic_optimizer, generator_optimizer, encoder_optimizer, head_optimizer;
extern amp::GradScaler scaler;
extern training::Accelerator accelerator;
extern training::Metric metric;
extern dist::ProcessGroup group;
extern data::DataLoader loader, validation;
extern data::Batch batch;
extern std::vector<data::Batch> batches, micro_batches;
extern std::vector<data::TextPair> pairs;
extern Tensor x, y, mask, inputs, images, labels, loss, loss_a, loss_b, real, fake, mixed, noise;
extern Device device;
extern DType precision;
extern std::filesystem::path save;

Tensor loss_of(const Net& net, const data::Batch& part);
void prepare_data();
void train_step();
void train(const Tensor& input, const Tensor& target, int64_t count);
double train(training::Accelerator& with, double lr);
double validate(const Net& net);
double validate(const Net& net, data::DataLoader& on);
