#pragma once

// What is decided between the update's two passes. A `Team` is the threads that run it together: one
// on the CPU, one block on a GPU. It offers lane(), size(), sync() and reduce(value, merge).

#include <lockstep/kernels/calls/update_formulas.h>

namespace lockstep::kernels {

/// From 1 at a `progress` of 0, down to 0 at 1.
LOCKSTEP_HD double half_cosine(double progress) {
#ifdef __CUDA_ARCH__
  return 0.5 * (1 + cospi(progress));  // needs no stack frame, unlike cos
#else
  return 0.5 * (1 + std::cos(M_PI * progress));
#endif
}

LOCKSTEP_HD double one_cycle_factor(const optim::Schedule& schedule, double t) {
  const auto total = static_cast<double>(schedule.total_steps);
  const double peak = schedule.pct_start * total - 1;
  const double first = 1 / schedule.div_factor;
  const double last = first / schedule.final_div_factor;
  if (t < peak) return 1 + (first - 1) * half_cosine(t / peak);
  return t >= total - 1 ? last : last + (1 - last) * half_cosine((t - peak) / (total - 1 - peak));
}

/// How far step `t` is into its period.
LOCKSTEP_HD double restart_progress(const optim::Schedule& schedule, int64_t t) {
  int64_t period = schedule.step_size;
  if (schedule.t_mult == 1) t %= period;
  for (; t >= period; period *= schedule.t_mult) t -= period;
  return static_cast<double>(t) / static_cast<double>(period);
}

LOCKSTEP_HD double schedule_factor(const optim::Schedule& schedule, int64_t applied_steps) {
  const auto t = static_cast<double>(applied_steps);
  const auto warmup = static_cast<double>(schedule.warmup_steps);
  if (t < warmup) return t / warmup;
  const auto progress = [&] {
    return std::fmin(1.0, (t - warmup) / (static_cast<double>(schedule.total_steps) - warmup));
  };
  const double least = schedule.min_lr_rate;
  switch (schedule.decay) {
    case optim::Decay::Linear:
      return least + (1 - least) * (1 - progress());
    case optim::Decay::Cosine:
      return least + (1 - least) * half_cosine(progress());
    case optim::Decay::CosineWarmRestarts:
      return least +
             (1 - least) * half_cosine(restart_progress(schedule, applied_steps - schedule.warmup_steps));
    case optim::Decay::InverseSqrt:
      return std::fmax(least, std::sqrt(warmup / t));
    case optim::Decay::Step:
      return std::fmax(least, std::pow(schedule.gamma,
                                       std::floor((t - warmup) / static_cast<double>(schedule.step_size))));
    case optim::Decay::OneCycle:
      return one_cycle_factor(schedule, t);
    default:
      return 1;
  }
}

/// 1 leaves the gradients alone, as for a norm that is not finite.
LOCKSTEP_HD double clip_factor(double norm, double max_norm) {
  return std::isfinite(norm) ? std::fmin(1.0, max_norm / (norm + 1e-6)) : 1.0;
}

template <class Team>
LOCKSTEP_KERNEL_CODE double total_norm(const Team& team, const SlotTable& table) {
  SumOfSquares sum{};
  for (int64_t chunk = team.lane(); chunk < table.chunks - table.local_chunks; chunk += team.size())
    sum.add(table.chunk_norms[chunk]);
  if (team.lane() == 0 && table.local_squares != nullptr) sum.ordinary += *table.local_squares;
  return team.reduce(sum, [](SumOfSquares a, SumOfSquares b) { return a + b; }).root();
}

template <class Team>
LOCKSTEP_KERNEL_CODE int64_t first_non_finite_parameter(const Team& team, const SlotTable& table) {
  int64_t first = team.lane();
  while (first < table.chunks && std::isfinite(table.chunk_norms[first])) first += team.size();
  first = team.reduce(first, [](int64_t a, int64_t b) { return a < b ? a : b; });
  return first < table.chunks ? table.slots[find_chunk(table, first).slot].parameter : -1;
}

template <class Team>
LOCKSTEP_KERNEL_CODE void settle_clip(const Team& team, const Clip& call) {
  const double norm = total_norm(team, call.table);
  if (team.lane() != 0) return;
  store(call.norm, call.norm_dtype, 0, norm);
  *call.factor = clip_factor(norm, call.max_norm);
}

/// A group's learning rate for a parameter's `step`-th update, before the schedule.
LOCKSTEP_HD double base_rate(const Hyperparameters& h, int64_t step) {
  using Rate = AdafactorSettings::Rate;
  if (h.adafactor.rate == Rate::Given) return h.lr;
  const auto t = static_cast<double>(step);
  return std::fmin(h.adafactor.rate == Rate::RelativeWithWarmup ? 1e-6 * t : h.lr, 1 / std::sqrt(t));
}

/// The coefficients for a parameter's `step`-th update, counting from 1, apart from `grad_factor`.
LOCKSTEP_HD Coefficients<double> rule_coefficients(const Hyperparameters& h, double lr, int64_t step) {
  Coefficients<double> c{};
  c.active = true;
  c.shrink = 1;
  c.step_size = lr;
  const auto t = static_cast<double>(step);
  switch (h.rule) {
    case RuleKind::Own:
      break;
    case RuleKind::Sgd:
    case RuleKind::Nesterov:
      c.nesterov = h.rule == RuleKind::Nesterov;
      c.decay = h.weight_decay;
      c.keep1 = h.sgd.momentum;
      c.take1 = step == 1 ? 1 : 1 - h.sgd.dampening;
      break;
    case RuleKind::Adafactor:  // `scale_step` completes `step_size`, and sets `decay`
      c.keep1 = h.adafactor.beta1;
      c.take1 = 1 - c.keep1;
      c.take2 = std::pow(t, h.adafactor.decay_rate);
      c.keep2 = 1 - c.take2;
      c.eps = h.adafactor.least_square;
      break;
    case RuleKind::Adam:
    case RuleKind::AdamW:
      if (h.rule == RuleKind::AdamW) c.shrink = 1 - lr * h.weight_decay;
      if (h.rule == RuleKind::Adam) c.decay = h.weight_decay;
      c.keep1 = h.adam.beta1;
      c.take1 = 1 - c.keep1;
      c.keep2 = h.adam.beta2;
      c.take2 = 1 - c.keep2;
      c.step_size /= 1 - std::pow(c.keep1, t);
      c.root_correction = 1 / std::sqrt(1 - std::pow(c.keep2, t));
      c.eps = h.adam.eps;
  }
  return c;
}

/// Writes one optimizer's coefficients and counts. Returns whether it had anything to update.
template <class Team>
LOCKSTEP_KERNEL_CODE bool settle_participant(const Team& team, const Participant& p, bool skip,
                                             bool faulted) {
  const double clip = clip_factor(p.status->norm, p.max_norm);
  const double lr_factor = schedule_factor(p.schedule, p.status->applied);
  // Neighbouring parameters nearly always share group and count, and so the two powers.
  Coefficients<double> c{};
  int64_t known_step = -1;
  int known_group = -1;
  int busy = 0;
  for (int64_t i = team.lane(); i < p.table.size; i += team.size()) {
    const Slot& slot = p.table.slots[i];
    const double factor = true_gradient_factor(slot);
    if (factor != 0) busy = 1;
    if (skip || factor == 0) {
      p.coefficients[i] = {};
      continue;
    }
    const int64_t step = ++p.steps[slot.parameter];
    if (step != known_step || slot.group != known_group) {
      c = rule_coefficients(p.groups[slot.group], base_rate(p.groups[slot.group], step) * lr_factor, step);
      known_step = step;
      known_group = slot.group;
    }
    c.grad_factor = clip * factor;
    p.coefficients[i] = c;
  }
  busy = team.reduce(busy, [](int a, int b) { return a | b; });
  team.sync();
  if (team.lane() == 0) {
    p.status->faulted = faulted;
    if (skip) {
      ++p.status->skipped;
      ++p.status->skipped_in_a_row;
    } else if (busy != 0) {
      ++p.status->applied;
      p.status->skipped_in_a_row = 0;
    }
  }
  return busy != 0;
}

LOCKSTEP_HD void settle_scale(const ScaleUpdate& update, bool overflow, bool applied) {
  ScaleCounters& counters = *update.counters;
  if (update.new_backward != 0) counters.halved = 0;
  if (overflow) {
    if (counters.halved == 0) *update.scale = std::fmax(*update.scale / 2, float{ScaleUpdate::kSmallest});
    counters = {.clean_steps = 0, .halved = 1};
  } else if (applied && ++counters.clean_steps >= update.growth_interval) {
    *update.scale = std::fmin(*update.scale * 2, float{ScaleUpdate::kLargest});
    counters.clean_steps = 0;
  }
}

/// The same outside a step, from one gradient's norm. A `ForEach` of one item runs it.
struct SettleScale {
  ScaleUpdate update = {};
  const double* norm = nullptr;
  bool applied = false;

  LOCKSTEP_KERNEL_CODE void operator()(int64_t /*item*/) const {
    settle_scale(update, !std::isfinite(*norm), applied);
  }
};

template <class Team>
LOCKSTEP_KERNEL_CODE void settle_step(const Team& team, const Settle& call) {
  bool overflow = false;
  for (int64_t i = 0; i < call.participant_count; ++i) {
    const Participant& p = call.participants[i];
    const double norm = total_norm(team, p.table);
    const int64_t culprit = std::isfinite(norm) ? -1 : first_non_finite_parameter(team, p.table);
    overflow = overflow || !std::isfinite(norm);
    if (team.lane() == 0) {
      p.status->norm = norm;
      p.status->culprit = culprit;
      call.norms[i] = static_cast<float>(norm);
    }
  }
  team.sync();
  const bool faulted = call.faulted_ranks != nullptr ? *call.faulted_ranks != 0 : call.fault->pending != 0;
  const bool skip = overflow || faulted;
  bool busy = false;
  for (int64_t i = 0; i < call.participant_count; ++i) {
    busy = settle_participant(team, call.participants[i], skip, faulted) || busy;
  }
  if (team.lane() != 0) return;
  *call.skipped = skip;
  for (int64_t i = 0; i < call.scale_count; ++i) settle_scale(call.scales[i], overflow, busy && !skip);
}

}  // namespace lockstep::kernels
