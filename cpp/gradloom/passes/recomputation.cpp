// A task reads whichever copy of a buffer was written last. All copies are equal, so a recipe may go anywhere between
// its origin and its deadline, and the choice of places affects only time and memory.
#include "gradloom/passes/recomputation.h"

#include <algorithm>
#include <numeric>

namespace gradloom {
namespace {

// A stage frees at least this share of the peak, and a round aims at as much.
constexpr int64_t kStageShare = 48;
// The most recipes that run to bring back one buffer.
constexpr size_t kLongestChain = 64;
// The search ends when a stage takes so many rounds, or the run has so many times its steps.
constexpr int kPatience = 100;
constexpr size_t kMostGrowth = 5;

bool lists(const Indices& list, int value) { return std::ranges::find(list, value) != list.end(); }

}  // namespace

struct Recomputation::Lifetimes {
  struct Span {
    int first, last;
  };

  Lifetimes(const Recomputation& owner, const Sequence& sequence)
      : copies(owner.bytes_.size()), alive(sequence.size() + 1) {
    const int end = static_cast<int>(sequence.size());
    for (int position = 0; position < end; ++position) {
      const Task& task = owner.tasks_[sequence[position].task];
      for (int buffer : task.reads) copies[buffer].back().last = position;
      for (int buffer : task.writes) copies[buffer].push_back({position, position});
    }
    for (size_t buffer = 0; buffer < copies.size(); ++buffer) {
      if (owner.schedule_.buffers[buffer].is_output && !copies[buffer].empty()) copies[buffer][0].last = end - 1;
      for (const auto [first, last] : copies[buffer]) {
        alive[first] += owner.bytes_[buffer];
        alive[last + 1] -= owner.bytes_[buffer];
      }
    }
    for (int position = 0; position < end; ++position) {
      for (int old : owner.tasks_[sequence[position].task].replaceable) {
        if (copy_before(old, position).last > position) continue;
        alive[position] -= owner.bytes_[old];
        alive[position + 1] += owner.bytes_[old];
        break;
      }
    }
    std::partial_sum(alive.begin(), alive.end(), alive.begin());
  }

  int peak() const { return static_cast<int>(std::ranges::max_element(alive) - alive.begin()); }
  // The copy that a task would read if it were inserted at this position.
  Span& copy_before(int buffer, int position) {
    return *std::prev(std::ranges::lower_bound(copies[buffer], position, {}, &Span::first));
  }

  std::vector<std::vector<Span>> copies;  // Of each buffer.
  std::vector<int64_t> alive;             // In bytes, at each position.
};

// One round: drops, of the buffers that lie idle at the peak, those that free the most for the least time.
class Recomputation::Search {
 public:
  Search(const Recomputation& owner, std::vector<bool>& was_dropped)
      : owner_(owner),
        was_dropped_(was_dropped),
        lifetimes_(owner, owner.sequence_),
        peak_(lifetimes_.peak()),
        states_(owner.bytes_.size()) {
    for (int position = 0; position < std::ssize(owner.sequence_); ++position) {
      if (!task_at(position).recipe) positions_.push_back(position);
    }
    positions_.push_back(static_cast<int>(owner.sequence_.size()));
  }

  int64_t peak_bytes() const { return lifetimes_.alive[peak_]; }

  // The sequence with the recipes of these buffers.
  Sequence extended(int stage) {
    std::vector<Drop> drops = possible_drops();
    std::ranges::stable_sort(drops, std::greater(), &Drop::merit);
    std::vector<Indices> inserted(owner_.sequence_.size());
    int64_t freed = 0;
    for (const Drop& drop : drops) {
      // One that the drops before it have made look different waits for the next round, and so do those far worse.
      if (freed > peak_bytes() / kStageShare || 2 * drop.merit < drops[0].merit) break;
      if (!try_to_take(drop)) continue;
      freed += drop.freed;
      was_dropped_[drop.buffer] = true;
      inserted[drop.position].insert(inserted[drop.position].end(), drop.tasks);
    }
    Sequence sequence;
    for (size_t position = 0; position < inserted.size(); ++position) {
      for (int task : inserted[position]) sequence.push_back({task, stage});
      sequence.push_back(owner_.sequence_[position]);
    }
    return sequence;
  }

 private:
  struct Drop {
    int buffer = -1;
    int position = 0;  // The tasks go before it.
    Indices tasks{};
    int64_t freed = 0;
    double merit = 0;
  };
  enum class State : char { Untouched, Needed, Dropped };

  const Task& task_at(int position) const { return owner_.tasks_[owner_.sequence_[position].task]; }

  std::vector<Drop> possible_drops() {
    std::vector<Drop> drops;
    std::vector<bool> is_seen(states_.size());
    double top_merit = 0;
    for (int position = peak_; position < std::ssize(owner_.sequence_); ++position) {
      for (int buffer : task_at(position).reads) {
        if (is_seen[buffer]) continue;
        is_seen[buffer] = true;
        if (position == peak_ || owner_.schedule_.buffers[buffer].is_output || was_dropped_[buffer]) continue;
        Drop best{.merit = top_merit / 2};
        for (int task : owner_.ways_to_make_[buffer]) {
          if (positions_[owner_.tasks_[task].recipe->origin] < peak_) consider({buffer, position}, task, best);
        }
        if (best.freed == 0) continue;
        std::ranges::sort(best.tasks);
        top_merit = std::max(top_merit, best.merit);
        // Among equals, the one that stays away longest.
        best.merit *= 1 + 0.1 * (best.position - peak_) / static_cast<double>(owner_.sequence_.size());
        drops.push_back(std::move(best));
      }
      for (int buffer : task_at(position).writes) is_seen[buffer] = true;
    }
    return drops;
  }

  // An input of the recipe that is dead at the peak must either live on through it, or be made again in its turn. This
  // tries the second for more and more of them, the largest first.
  void consider(Drop drop, int task, Drop& best) {
    Indices dead, made;
    double cost = 0;
    int64_t kept = 0;
    const int64_t bytes = owner_.bytes_[drop.buffer];
    while (drop.tasks.size() < kLongestChain) {
      const Task& next = owner_.tasks_[task];
      drop.position = std::min(drop.position, positions_[next.recipe->deadline]);
      cost += next.recipe->cost;
      if (drop.position <= peak_ || static_cast<double>(bytes) / cost <= best.merit) return;
      drop.tasks.push_back(task);
      for (int output : next.writes) {
        made.push_back(output);
        if (const auto found = std::ranges::find(dead, output); found != dead.end()) {
          dead.erase(found);
          kept -= owner_.bytes_[output];
        }
      }
      for (int input : next.reads) {
        if (lists(dead, input) || lists(made, input) || lifetimes_.copy_before(input, drop.position).last >= peak_)
          continue;
        dead.push_back(input);
        kept += owner_.bytes_[input];
      }
      drop.freed = bytes - kept;
      drop.merit = static_cast<double>(drop.freed) / cost;
      if (drop.merit > best.merit) best = drop;
      task = -1;
      int64_t largest = 0;
      for (int input : dead) {
        const Indices& ways = owner_.ways_to_make_[input];
        if (ways.empty() || owner_.bytes_[input] <= largest) continue;
        if (positions_[owner_.tasks_[ways[0]].recipe->deadline] <= peak_) continue;
        task = ways[0];
        largest = owner_.bytes_[input];
      }
      if (task < 0) return;
    }
  }

  bool try_to_take(const Drop& drop) {
    const auto reads_dropped = [&](int task) {
      return std::ranges::any_of(owner_.tasks_[task].reads,
                                 [&](int input) { return states_[input] == State::Dropped; });
    };
    if (states_[drop.buffer] != State::Untouched || std::ranges::any_of(drop.tasks, reads_dropped)) return false;
    for (int task : drop.tasks) {
      for (int input : owner_.tasks_[task].reads) states_[input] = State::Needed;
      for (int output : owner_.tasks_[task].writes) states_[output] = State::Dropped;
    }
    return true;
  }

  const Recomputation& owner_;
  std::vector<bool>& was_dropped_;  // In this stage. Two buffers could otherwise push each other out without end.
  Lifetimes lifetimes_;
  const int peak_;
  std::vector<State> states_;  // Of each buffer, in this round.
  Indices positions_;          // In the sequence, of each of the schedule's steps and of its end.
};

Indices replaceable_buffers(const Schedule& schedule, const Step& step) {
  if (const KernelStep* product = step.product(); product && product->replaceable >= 0) return {product->replaceable};
  const auto* map = step.as<MapStep>();
  if (!map || map->outputs.size() != 1 || map->reduces() || !schedule.covers_buffer(map->outputs[0])) return {};
  const Operand& output = map->outputs[0];
  Indices found;
  for (const Operand& old : map->inputs) {
    if (old.dtype == output.dtype && old.layout.same_elements(output.layout) && schedule.covers_buffer(old) &&
        std::ranges::count(map->inputs, old.buffer, &Operand::buffer) == 1)
      found.push_back(old.buffer);
  }
  return found;
}

Recomputation::Recomputation(Schedule schedule)
    : schedule_(std::move(schedule)),
      recipes_(recipes_of(schedule_)),
      bytes_(schedule_.buffers.size()),
      ways_to_make_(schedule_.buffers.size()) {
  for (const Step& step : schedule_.steps) {
    Task task = task_of({&step, 1});
    // Another piece of an assembly, which must be there already.
    for (int buffer : Indices(task.writes)) {
      if (std::exchange(bytes_[buffer], schedule_.buffers[buffer].bytes) == 0) continue;
      task.writes.erase(std::ranges::find(task.writes, buffer));
      task.reads.push_back(buffer);
    }
    sequence_.push_back({static_cast<int>(tasks_.size()), 0});
    tasks_.push_back(std::move(task));
  }
  for_each_step(schedule_.steps, [&](const Step& step) { run_cost_ += cost_of(step, schedule_); });
  // In the order of the steps that they repeat, which is therefore one in which they can run.
  std::vector<std::pair<const Recipe*, int>> all;
  for (size_t buffer = 0; buffer < recipes_.size(); ++buffer) {
    for (const Recipe& recipe : recipes_[buffer]) all.emplace_back(&recipe, buffer);
  }
  std::ranges::stable_sort(all, {}, [](const auto& entry) { return entry.first->rank; });
  for (const auto& [recipe, buffer] : all) {
    ways_to_make_[buffer].push_back(static_cast<int>(tasks_.size()));
    tasks_.emplace_back(task_of(recipe->steps)).recipe = recipe;
  }
  least_peak_ = std::ranges::max(Lifetimes(*this, sequence_).alive);
}

Recomputation::Task Recomputation::task_of(std::span<const Step> steps) const {
  Task task;
  for_each_step(steps, [&](const Step& step) {
    for (int buffer : step.reads()) {
      if (bytes_[buffer] > 0 && !lists(task.reads, buffer) && !lists(task.writes, buffer)) task.reads.push_back(buffer);
    }
    for (int buffer : step.writes()) {
      const BufferInfo& info = schedule_.buffers[buffer];
      if (info.place == Place::Arena && info.bytes > 0 && !lists(task.writes, buffer)) task.writes.push_back(buffer);
    }
  });
  for (int old : steps.size() == 1 ? replaceable_buffers(schedule_, steps[0]) : Indices()) {
    if (lists(task.reads, old) && !task.writes.empty()) task.replaceable.push_back(old);
  }
  return task;
}

double Recomputation::extra_time() const {
  double extra = 0;
  for (const Entry& entry : sequence_) extra += tasks_[entry.task].recipe ? tasks_[entry.task].recipe->cost : 0;
  return extra / run_cost_;
}

bool Recomputation::advance() {
  if (is_exhausted_) return false;
  const int64_t start = least_peak_, goal = start - start / kStageShare;
  Sequence best;
  std::vector<bool> was_dropped(bytes_.size());
  for (int round = 0; !is_exhausted_; ++round) {
    Search search(*this, was_dropped);
    if (search.peak_bytes() < least_peak_) {
      least_peak_ = search.peak_bytes();
      best = sequence_;
      if (least_peak_ <= goal) break;
    }
    Sequence longer = search.extended(stage_ + 1);
    is_exhausted_ =
        round == kPatience || longer.size() == sequence_.size() || longer.size() > kMostGrowth * schedule_.steps.size();
    if (!is_exhausted_) sequence_ = std::move(longer);
  }
  if (least_peak_ == start) return false;
  sequence_ = std::move(best);
  ++stage_;
  return true;
}

// The costliest first. Without a recipe, the earlier copies of its outputs live on in place of its own.
Recomputation::Sequence Recomputation::without_needless_recipes(Sequence sequence, int64_t most_bytes) const {
  Lifetimes lifetimes(*this, sequence);
  std::vector<int> order;
  for (int position = 0; position < std::ssize(sequence); ++position) {
    if (tasks_[sequence[position].task].recipe) order.push_back(position);
  }
  std::ranges::stable_sort(order, std::greater(), [&](int at) { return tasks_[sequence[at].task].recipe->cost; });
  for (int position : order) {
    const Indices& outputs = tasks_[sequence[position].task].writes;
    const auto is_plainly_needed = [&](int buffer) {
      if (lifetimes.copy_before(buffer, position + 1).last == position) return false;
      const int start = lifetimes.copy_before(buffer, position).last + 1;
      int at = position - 1;
      while (at >= start && lifetimes.alive[at] + bytes_[buffer] <= most_bytes) --at;
      return at >= start;
    };
    if (std::ranges::any_of(outputs, is_plainly_needed)) continue;
    // Gives the most that is then alive where it has changed.
    const auto extend = [&](int64_t sign) {
      int64_t most = 0;
      for (int buffer : outputs) {
        if (lifetimes.copy_before(buffer, position + 1).last == position) continue;
        for (int at = lifetimes.copy_before(buffer, position).last + 1; at < position; ++at)
          most = std::max(most, lifetimes.alive[at] += sign * bytes_[buffer]);
      }
      return most;
    };
    if (extend(1) > most_bytes) {
      extend(-1);
      continue;
    }
    for (int buffer : outputs) {
      auto& copies = lifetimes.copies[buffer];
      const auto own = std::ranges::find(copies, position, &Lifetimes::Span::first);
      if (own->last > position) own[-1].last = std::max(own[-1].last, own->last);
      copies.erase(own);
    }
    sequence[position].task = -1;
  }
  std::erase_if(sequence, [](const Entry& entry) { return entry.task < 0; });
  return sequence;
}

Schedule Recomputation::schedule_at(int stage, int64_t most_bytes) const {
  Sequence sequence = sequence_;
  std::erase_if(sequence, [&](const Entry& entry) { return entry.stage > stage; });
  // One that goes may leave others unread, or their inputs dead.
  for (int pass = 0; pass < 3; ++pass) sequence = without_needless_recipes(std::move(sequence), most_bytes);
  Schedule result{schedule_.buffers, schedule_.setup, {}, schedule_.outputs};
  std::vector<int> latest(schedule_.buffers.size());
  std::iota(latest.begin(), latest.end(), 0);
  const auto rename = [&](Computation& step) {
    for (auto* operands : {&step.inputs, &step.outputs}) {
      for (Operand& operand : *operands) operand.buffer = latest[operand.buffer];
    }
  };
  for (const Entry& entry : sequence) {
    const Recipe* recipe = tasks_[entry.task].recipe;
    Steps steps = recipe ? recipe->steps : Steps{schedule_.steps[entry.task]};
    const int first_new = static_cast<int>(result.buffers.size());
    for_each_step(steps, [&](Step& step) {
      for (int buffer : recipe ? step.writes() : Indices()) {
        if (latest[buffer] >= first_new) continue;
        latest[buffer] = static_cast<int>(result.buffers.size());
        result.buffers.emplace_back(schedule_.buffers[buffer]).is_output = false;
      }
      if (auto* pack = step.as<PackStep>()) {
        rename(pack->product);
        pack->output.buffer = latest[pack->output.buffer];
        return;
      }
      rename(*step.computation());
      if (auto* product = step.product(); product && product->epilogue) {
        rename(*product->epilogue);
        if (product->replaceable >= 0) product->replaceable = latest[product->replaceable];
      }
    });
    std::ranges::move(steps, std::back_inserter(result.steps));
  }
  return result;
}

}  // namespace gradloom
