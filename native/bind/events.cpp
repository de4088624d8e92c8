// The kernels of events, each as a lazy MLX primitive.
#include <nanobind/stl/array.h>

#include "bind/checks.h"

namespace lattice {
namespace {

Events describe_events(const array& x, bool binary, bool batch_major) {
  require(x.ndim() == 1 || x.ndim() == 2, "expected a vector or a matrix of events");
  require(x.dtype() == mx::bool_ || x.dtype() == mx::float32, "expected bool or float32 events");
  const bool vector = x.ndim() == 1;
  return {.data = nullptr,
          .bytes = x.dtype() == mx::bool_,
          .binary = binary,
          .batch_major = !vector && batch_major,
          .sources = x.shape(!vector && batch_major),
          .columns = vector ? 1 : x.shape(!batch_major)};
}

mx::Shape product_shape(const array& x, const Events& events, int targets) {
  require(targets >= 0, "expected a size that is not negative");
  mx::Shape shape = x.shape();
  shape[events.batch_major] = targets;
  return shape;
}

using Weighted = std::array<Optional, 4>;  // offsets, indices, weights, and perhaps their order

void check_side(const Weighted& side, int64_t segments, const array& weights) {
  require(segment_count(side[0].value(), side[1].value()) == segments,
          "the matrix does not fit the events");
  const bool shared = weights.size() == 1 && !side[3];
  expect(side[2].value(), {shared ? 1 : length(*side[1])}, weights.dtype());
  expect(side[3], side[1]->shape(), mx::int32);
}

WeightedSegments side_at(const Views& v, int first) {
  return {.segments = segments_of(v[first], v[first + 1]),
          .weights = v[first + 2],
          .order = v[first + 3]};
}

Events bound(Events events, const View& data) {
  events.data = data;
  return events;
}

array event_product(const array& x, bool binary, bool batch_major,
                    const std::optional<Weighted>& by_source,
                    const std::optional<Weighted>& by_target, int targets) {
  const Events events = describe_events(x, binary, batch_major);
  require(by_source || by_target, "expected the matrix in at least one direction");
  const array weights = (by_source ? *by_source : *by_target)[2].value();
  const Type type = type_of(weights);
  const bool shared = weights.size() == 1;
  std::vector<Optional> inputs{x};
  for (const auto* side : {&by_source, &by_target}) {
    const Weighted parts = side->value_or(Weighted{});
    if (*side) check_side(parts, side == &by_source ? events.sources : targets, weights);
    inputs.insert(inputs.end(), parts.begin(), parts.end());
  }
  return launch("EventProduct", inputs, {product_shape(x, events, targets)}, {mx::float32},
                [=](const KernelSet& k, const Views& v) {
                  k.event_product({.type = type,
                                   .shared_weight = shared,
                                   .by_source = side_at(v, 1),
                                   .by_target = side_at(v, 5),
                                   .events = bound(events, v[0]),
                                   .targets = targets,
                                   .out = v[9]});
                })[0];
}

array random_product(const array& x, const StreamFields& fields, bool push,
                     const Optional& levels) {
  const RandomStreams streams = streams_of(fields);
  const Events events = describe_events(x, false, false);
  require(events.sources == (push ? streams.count : streams.length),
          "the matrix does not fit the events");
  expect(levels, {kLevels}, mx::float32);
  return launch("RandomProduct", {x, levels},
                {product_shape(x, events, push ? streams.length : streams.count)}, {mx::float32},
                [=](const KernelSet& k, const Views& v) {
                  k.random_product({.streams = streams,
                                    .push = push,
                                    .events = bound(events, v[0]),
                                    .out = v[2],
                                    .levels = v[1]});
                })[0];
}

array event_update(const Weighted& by_source, const array& spikes, const array& trace, float low,
                   float high) {
  const array weights = by_source[2].value();
  const Type type = type_of(weights);
  const Events events = describe_events(spikes, true, false);
  require(spikes.ndim() == 1 && trace.ndim() == 1, "expected vectors of spikes and traces");
  check_side(by_source, events.sources, weights);
  expect(weights, by_source[1]->shape(), weights.dtype());
  expect(trace, trace.shape(), mx::float32);
  return launch(
      "EventUpdate", {weights, by_source[0], by_source[1], by_source[3], spikes, trace},
      {weights.shape()}, {weights.dtype()},
      [=](const KernelSet& k, const Views& v) {
        k.event_update(
            {.type = type,
             .by_source = {.segments = segments_of(v[1], v[2]), .weights = v[0], .order = v[3]},
             .events = bound(events, v[4]),
             .trace = v[5],
             .targets = v[5].rows,
             .low = low,
             .high = high,
             .out = v[6]});
      },
      kWaitToOverwrite)[0];
}

}  // namespace

void bind_events(nb::module_& m) {
  m.def("event_product", event_product);
  m.def("random_product", random_product);
  m.def("event_update", event_update);
}

}  // namespace lattice
