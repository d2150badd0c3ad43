#include "chain_program.h"

#include <algorithm>
#include <numeric>

namespace trt_deform {

std::vector<int> Step::operands() const {
  if (is_arithmetic() || kind == StepKind::kConcat) return {first, second};
  return std::vector<int>(kind != StepKind::kInput, first);
}

int Step::vector_size() const {
  switch (kind) {
    case StepKind::kLinear:
      return padded();
    case StepKind::kNorm:
      return 2 * padded() + kChainTile;
    case StepKind::kAffine:
      return 2 * padded();
    case StepKind::kClip:
    case StepKind::kInverseSigmoid:
      return kChainTile;
    default:
      return 0;
  }
}

namespace {

constexpr int kNone = -1;
constexpr int kLeastChunk = 128;  // a tile for each of four warps

bool is_activation(StepKind kind) { return kind >= StepKind::kRelu && kind <= StepKind::kSin; }

bool moves_columns(StepKind kind) {
  return (kind >= StepKind::kSoftmax && kind <= StepKind::kConcat) || kind == StepKind::kMax;
}

// An instruction whose slots are still buffers' numbers.
struct Draft {
  Instruction in;
  int a, b, to;

  bool is_product() const { return in.kind == StepKind::kLinear; }
};

// Some columns of every row, from the draft that writes them to the last that reads them.
struct Buffer {
  int bytes, size;
  int first, last, offset;
};

// A step, with those after it that the same instruction computes.
struct Group {
  int head = kNone, addend = kNone;
  StepKind activation = StepKind::kCopy;
};

class Compiler {
 public:
  // With `chunk`, no hidden layer keeps more columns than that. `plain` is as in ChainPrograms.
  Compiler(const Steps& steps, Element type, int chunk, bool plain)
      : steps_(steps),
        all_(steps.all),
        type_(type),
        chunk_(chunk),
        plain_(plain),
        readers_(all_.size()),
        groups_(all_.size()),
        buffer_of_(all_.size(), kNone) {
    for (int i = all_.size() - 1; i >= 0; --i) {
      if (readers_[i].empty() && !is_result(i)) continue;
      groups_[i].head = i;
      for (const int operand : all_[i].operands()) readers_[operand].push_back(i);
    }
    for (int i = 0; i < int(all_.size()) && !plain; ++i) fuse(i);
  }

  int widest_hidden() const {
    int widest = 0;
    for (int i = 0; i < int(all_.size()); ++i) {
      if (is_hidden(i)) widest = std::max(widest, all_[i].width);
    }
    return widest;
  }

  // Empty if it is too long, or its rows too wide.
  ChainProgram program() {
    for (int i = 0; i < int(all_.size()); ++i) {
      if (groups_[i].head == kNone || is_chunked(i)) continue;
      if (all_[i].kind != StepKind::kInput) emit(i);
      for (int output = 0; output < int(steps_.results.size()); ++output) {
        if (steps_.results[output] == i && output != direct_output(i)) emit_output(output);
      }
    }
    ChainProgram program{};
    const int row_bytes = allocate();
    if (drafts_.size() >= ChainProgram::kCapacity || row_bytes > UINT16_MAX) return program;
    synchronise();
    program.count = program.first_product = drafts_.size();
    program.pitch = row_bytes + 32;
    program.instructions[program.count].width = UINT16_MAX;
    program.instructions[program.count].extent = 1;
    for (int i = program.count - 1; i >= 0; --i) {
      Instruction& in = program.instructions[i] = drafts_[i].in;
      in.a = slot(drafts_[i].a), in.b = slot(drafts_[i].b), in.to = slot(drafts_[i].to);
      in.next = program.first_product;
      if (drafts_[i].is_product() && in.a.bytes == 2) program.first_product = i;
    }
    return program;
  }

 private:
  bool is_result(int step) const {
    return std::count(steps_.results.begin(), steps_.results.end(), step);
  }
  bool has_one_use(int step) const { return readers_[step].size() == 1 && !is_result(step); }
  int bytes(int step) const { return all_[step].fp32 ? 4 : element_bytes(type_); }
  bool is_product(int step) const {
    return groups_[step].head != kNone && all_[groups_[step].head].kind == StepKind::kLinear;
  }

  // A group is kept under its last step, where all that it reads is ready.
  void fuse(int i) {
    const Step& step = all_[i];
    const bool adds = step.kind == StepKind::kAdd && all_[step.second].width == step.width;
    if (groups_[i].head == kNone || !(adds || is_activation(step.kind))) return;
    std::vector<int> operands = step.operands();
    std::sort(operands.rbegin(), operands.rend());
    for (const int operand : operands) {
      Group group = groups_[operand];
      if (!has_one_use(operand) || group.activation != StepKind::kCopy) continue;
      if (adds ? !is_product(operand) || group.addend != kNone
               : !is_product(operand) && !all_[operand].is_arithmetic())
        continue;
      if (adds) group.addend = step.first + step.second - operand;
      if (!adds) group.activation = step.kind;
      groups_[i] = group, groups_[operand] = {};
      return;
    }
  }

  // A product that only another product reads, and which is not itself the second of such a pair.
  bool is_hidden(int step) const {
    return is_product(step) && groups_[step].addend == kNone && has_one_use(step) &&
           all_[readers_[step][0]].kind == StepKind::kLinear &&
           !is_chunked(all_[groups_[step].head].first);
  }
  bool is_chunked(int step) const { return chunk_ && all_[step].width > chunk_ && is_hidden(step); }

  // The output that a step's own instruction writes, if there is one.
  int direct_output(int i) const {
    const Step& step = all_[i];
    if (step.width % 4 || step.kind == StepKind::kInput || moves_columns(step.kind)) return kNone;
    const auto found = std::find(steps_.results.begin(), steps_.results.end(), i);
    return found == steps_.results.end() ? kNone : found - steps_.results.begin();
  }

  int new_buffer(int width, int bytes) {
    buffers_.push_back({bytes, round_up(width, kChainTile) * bytes, kNone, kNone, 0});
    return buffers_.size() - 1;
  }

  static Draft draft(StepKind kind, int width) {
    Draft d{{}, kNone, kNone, kNone};
    d.in.kind = kind, d.in.activation = StepKind::kCopy, d.in.tensor = kNone, d.in.width = width;
    return d;
  }

  // An input's copy starts as early as it can, but takes no room while chunks need it.
  int buffer(int step) {
    if (buffer_of_[step] != kNone) return buffer_of_[step];
    Draft d = draft(StepKind::kInput, all_[step].width);
    d.in.tensor = std::count_if(all_.begin(), all_.begin() + step,
                                [](const Step& s) { return s.kind == StepKind::kInput; });
    d.to = buffer_of_[step] = new_buffer(all_[step].width, bytes(step));
    drafts_.insert(plain_ ? drafts_.end() : drafts_.begin() + next_load_++, d);
    return d.to;
  }

  // The instruction of the group that ends at step i, but for its buffers.
  Draft described(int i) const {
    const int head = groups_[i].head;
    const Step& step = all_[head];
    Draft d = draft(step.kind, step.width);
    d.in.activation = is_activation(step.kind) ? step.kind : groups_[i].activation;
    const bool is_number = step.kind == StepKind::kSlice || step.kind == StepKind::kSoftmax;
    d.in.extent =
        is_number ? step.second : all_[step.is_arithmetic() ? step.second : step.first].width;
    d.in.stride = all_[step.first].padded() / kChainTile;
    d.in.has_bias = true;
    for (int earlier = 0; earlier < head; ++earlier) {
      d.in.vectors += all_[earlier].vector_size() / kChainTile;
      d.in.weights += steps_.tiles(all_[earlier]);
    }
    return d;
  }

  void push(Draft d) {
    d.in.turn = turn_;
    if (d.is_product()) turn_ += ceil_div(int{d.in.width}, kChainTile);
    drafts_.push_back(d);
  }

  void emit(int i) {
    const Group& group = groups_[i];
    const std::vector<int> operands = all_[group.head].operands();
    const bool chunked = is_chunked(operands[0]);
    const int second = operands.size() == 2 ? operands[1] : group.addend;
    Draft d = described(i);
    if (!chunked) d.a = buffer(operands[0]);
    if (second != kNone) d.b = buffer(second);
    if (chunked) d = emit_chunks(d, operands[0]);
    d.in.tensor = direct_output(i), d.in.fp32 = bytes(i) == 4;
    const int stores = std::count(steps_.results.begin(), steps_.results.end(), i);
    if (!readers_[i].empty() || stores > (d.in.tensor != kNone))
      d.to = buffer_of_[i] = new_buffer(all_[i].width, bytes(i));
    push(d);
    if (chunked) next_load_ = drafts_.size();
  }

  // Each chunk of the hidden layer is made, and added to the FP32 sums of the product that reads
  // it. Gives that product's last part.
  Draft emit_chunks(Draft reader, int hidden) {
    const int width = all_[hidden].width, source = buffer(all_[groups_[hidden].head].first);
    const int sums = new_buffer(reader.in.width, 4);
    for (int start = 0;; start += chunk_) {
      Draft maker = described(hidden), part = reader;
      maker.in.width = part.in.extent = std::min(chunk_, width - start);
      maker.in.vectors += start / kChainTile;
      maker.in.weights += start / kChainTile * maker.in.stride;
      maker.a = source;
      maker.to = part.a = new_buffer(maker.in.width, bytes(hidden));
      push(maker);
      part.in.weights += start / kChainTile;
      if (start) part.b = sums;
      if (start + chunk_ >= width) return part;
      part.to = sums, part.in.has_bias = false, part.in.activation = StepKind::kCopy;
      push(part);
    }
  }

  void emit_output(int output) {
    const int step = steps_.results[output], width = all_[step].width;
    Draft d = draft(width % 4 ? StepKind::kSlice : StepKind::kCopy, width);
    d.a = buffer(step), d.in.tensor = output, d.in.fp32 = bytes(step) == 4;
    push(d);
  }

  // A result takes the place of an operand that is not needed again, if each thread overwrites only
  // what it has read itself.
  void find_lifetimes() {
    const int count = drafts_.size();
    for (int i = 0; i < count; ++i) {
      for (const int used : {drafts_[i].a, drafts_[i].b, drafts_[i].to}) {
        if (used == kNone) continue;
        if (buffers_[used].first == kNone) buffers_[used].first = i;
        buffers_[used].last = i;
      }
    }
    for (int i = 0; i < count; ++i) {
      const Draft d = drafts_[i];
      if (d.to == kNone || buffers_[d.to].first != i || moves_columns(d.in.kind)) continue;
      const bool shares_b = d.is_product() ? d.b == d.a : d.in.extent == 1;
      for (const int old : {d.is_product() ? kNone : d.a, shares_b ? kNone : d.b}) {
        if (old == kNone || buffers_[old].last != i || buffers_[old].bytes != buffers_[d.to].bytes)
          continue;
        if (old == d.b && shares_b) continue;
        buffers_[old].last = buffers_[d.to].last;
        buffers_[d.to].size = 0;
        for (Draft& other : drafts_) {
          for (int* used : {&other.a, &other.b, &other.to}) *used = *used == d.to ? old : *used;
        }
        break;
      }
    }
  }

  static bool overlap(const Buffer& a, const Buffer& b) {
    return a.offset < b.offset + b.size && b.offset < a.offset + a.size;
  }

  // The largest first, each as low as it can be. Gives the bytes of a row.
  int allocate() {
    find_lifetimes();
    std::vector<Buffer*> order;
    for (Buffer& each : buffers_) order.push_back(&each);
    std::stable_sort(order.begin(), order.end(),
                     [](const Buffer* a, const Buffer* b) { return a->size > b->size; });
    int total = 0;
    for (size_t i = 0; i < order.size() && order[i]->size; ++i) {
      Buffer& own = *order[i];
      for (size_t j = 0; j < i;) {
        const Buffer& other = *order[j++];
        if (own.first <= other.last && other.first <= own.last && overlap(own, other))
          own.offset = other.offset + other.size, j = 0;
      }
      total = std::max(total, own.offset + own.size);
    }
    return total;
  }

  Slot slot(int buffer) const {
    if (buffer == kNone) return {};
    return {uint16_t(buffers_[buffer].offset), uint8_t(buffers_[buffer].bytes)};
  }

  // Only products share a row among warps, so only they need barriers.
  bool conflict(const Draft& a, const Draft& b) const {
    const auto spoils = [&](const Draft& writer, const Draft& other) {
      for (const int used : {other.a, other.b, other.to}) {
        if (writer.to != kNone && used != kNone && overlap(buffers_[writer.to], buffers_[used]))
          return true;
      }
      return false;
    };
    return (a.is_product() || b.is_product()) && (spoils(a, b) || spoils(b, a));
  }

  void synchronise() {
    std::vector<Draft> unordered, copying;  // since the last barrier, and the last wait
    for (Draft& d : drafts_) {
      d.in.waits = std::any_of(copying.begin(), copying.end(),
                               [&](const Draft& load) { return load.to == d.a || load.to == d.b; });
      if (d.in.waits)
        unordered.insert(unordered.end(), copying.begin(), copying.end()), copying.clear();
      d.in.barrier = std::any_of(unordered.begin(), unordered.end(),
                                 [&](const Draft& earlier) { return conflict(earlier, d); });
      if (d.in.barrier) unordered.clear();
      (d.in.kind == StepKind::kInput ? copying : unordered).push_back(d);
    }
  }

  const Steps& steps_;
  const std::vector<Step>& all_;
  Element type_;
  int chunk_;
  bool plain_;
  std::vector<std::vector<int>> readers_;
  std::vector<Group> groups_;  // with no head, if a step is fused into a later one or never used
  std::vector<int> buffer_of_;
  std::vector<Buffer> buffers_;
  std::vector<Draft> drafts_;
  int next_load_ = 0;
  uint8_t turn_ = 0;
};

}  // namespace

ChainPrograms compile_chain(const Steps& steps, Element type) {
  ChainPrograms programs{};
  programs.plain = Compiler(steps, type, 0, true).program();
  Compiler whole(steps, type, 0, false);
  const int widest = whole.widest_hidden();
  programs.chunked[0] = whole.program();
  for (int i = 1, last = widest; i < ChainPrograms::kChunkings; ++i) {
    const int chunk = round_up(ceil_div(widest, 1 << i), kLeastChunk);
    if (chunk < last) programs.chunked[i] = Compiler(steps, type, chunk, false).program();
    last = chunk;
  }
  return programs;
}

}  // namespace trt_deform
