// Builds a part of a lazy graph again on other inputs, without running the Python that made it.
#include <nanobind/stl/vector.h>

#include <unordered_map>
#include <unordered_set>

#include "bind/primitive.h"
#include "mlx/ops.h"

namespace lattice {
namespace {

using Ids = std::unordered_set<uintptr_t>;

// The arrays that `results` need and that depend on `starts`, each after its inputs.
Arrays between(const Arrays& starts, const Arrays& results) {
  Ids seen, dependent;
  for (const array& start : starts) seen.insert(start.id()), dependent.insert(start.id());
  Arrays order;
  std::vector<std::pair<array, bool>> waiting;  // and whether its inputs have been visited
  for (const array& result : results) waiting.emplace_back(result, false);
  while (!waiting.empty()) {
    const auto [node, opened] = waiting.back();
    waiting.pop_back();
    const Arrays& inputs = node.inputs();
    if (!opened) {
      if (!seen.insert(node.id()).second) continue;
      waiting.emplace_back(node, true);
      for (const array& input : inputs) waiting.emplace_back(input, false);
    } else if (std::ranges::any_of(inputs,
                                   [&](const array& a) { return dependent.contains(a.id()); })) {
      dependent.insert(node.id());
      order.push_back(node);
    }
  }
  return order;
}

// `starts` once each, and then every other traced array that the part between reads or gives.
Arrays traced_inputs(const Arrays& starts, const Arrays& results) {
  const Arrays inside = between(starts, results);
  Ids known;
  for (const array& node : inside) known.insert(node.id());
  Arrays found;
  const auto add = [&](const Arrays& arrays, bool only_traced) {
    for (const array& a : arrays)
      if ((!only_traced || a.is_tracer()) && known.insert(a.id()).second) found.push_back(a);
  };
  add(starts, false);
  for (const array& node : inside) add(node.inputs(), true);
  add(results, true);
  return found;
}

// `results` as they would be if each of `starts` had been its entry of `replacements`.
Arrays replay(const Arrays& starts, Arrays results, const Arrays& replacements) {
  require(starts.size() == replacements.size(), "expected one replacement for each start");
  std::unordered_map<uintptr_t, array> made;
  for (size_t i = 0; i < starts.size(); ++i)
    if (starts[i].id() != replacements[i].id()) made.emplace(starts[i].id(), replacements[i]);
  const auto replace = [&](Arrays& arrays) {
    bool changed = false;
    for (array& a : arrays)
      if (const auto found = made.find(a.id()); found != made.end())
        a = found->second, changed = true;
    return changed;
  };
  for (const array& node : between(starts, results)) {
    Arrays inputs = node.inputs();
    if (made.contains(node.id()) || !replace(inputs)) continue;
    const Arrays outputs = node.outputs();
    std::vector<mx::Shape> shapes;
    std::vector<mx::Dtype> types;
    for (const array& out : outputs) shapes.push_back(out.shape()), types.push_back(out.dtype());
    const Arrays copies = array::make_arrays(shapes, types, node.primitive_ptr(), inputs);
    for (size_t i = 0; i < outputs.size(); ++i) made.emplace(outputs[i].id(), copies[i]);
  }
  replace(results);
  return results;
}

}  // namespace

void bind_replay(nb::module_& m) {
  // The same value as a new node, on which nothing depends yet.
  m.def("new_node", [](const array& a) { return mx::copy(a); });
  m.def("traced_inputs", traced_inputs);
  m.def("replay", replay);
}

}  // namespace lattice
