#include "gradloom/autodiff/contributions.h"

#include <algorithm>
#include <map>

#include "gradloom/ops/assembly.h"
#include "gradloom/ops/elementwise.h"
#include "gradloom/ops/indexing.h"
#include "gradloom/ops/matmul.h"
#include "gradloom/ops/quantized.h"
#include "gradloom/ops/views.h"

namespace gradloom {
namespace {

// Joining copies both factors, which pays while they are thinner than this.
constexpr int64_t kShallowProduct = 256;

// How many views, casts and slices are looked through. It also bounds the recursion.
constexpr int kMostNesting = 8;

Tensor total_of(const Tensors& contributions, int depth);

// Replaces the terms that share a key by what `merge` makes of them, after all others. An empty key shares nothing.
template <class Key, class Merge>
Tensors merge_groups(const Tensors& terms, const Key& key_of, const Merge& merge) {
  std::vector<Ints> keys;
  std::map<Ints, Tensors> groups;
  for (const Tensor& term : terms) groups[keys.emplace_back(key_of(term))].push_back(term);
  groups.erase(Ints());
  Tensors merged;
  for (size_t i = 0; i < terms.size(); ++i) {
    if (keys[i].empty()) merged.push_back(terms[i]);
  }
  for (const auto& [key, group] : groups)
    std::ranges::copy(group.size() > 1 ? merge(group) : group, std::back_inserter(merged));
  return merged;
}

bool is_placed_piece(const Tensor& term) {
  return term.made_by(kAssemble) && term.inputs().size() == 1 && term.input(0).count() > 0;
}

bool is_wrapper(const Tensor& term) { return term.made_by(kReshape) || term.made_by(kPermute) || term.made_by(kCast); }

bool wraps_mostly_zeros(const Tensor& term) {
  const Tensor* inner = &term;
  for (int depth = 0; depth < kMostNesting && is_wrapper(*inner); ++depth) inner = &inner->input(0);
  return inner != &term && (is_placed_piece(*inner) || inner->made_by(kScatterAdd));
}

// Terms that are mostly zeros are added up before they are reshaped or permuted in the same way. Casts are left out.
Tensors merge_wrapped(const Tensors& terms, int depth) {
  const auto key_of = [](const Tensor& term) {
    if (!wraps_mostly_zeros(term)) return Ints();
    Ints key{term.made_by(kReshape), term.made_by(kPermute), static_cast<int64_t>(term.input(0).dtype()),
             term.input(0).rank()};
    key.insert(key.end(), term.input(0).shape());
    key.insert(key.end(), term.attrs().bits());
    return key;
  };
  return merge_groups(terms, key_of, [depth](const Tensors& group) {
    Tensors inner;
    for (const Tensor& term : group) inner.push_back(term.input(0));
    const Tensor total = total_of(inner, depth + 1);
    return Tensors{group[0].made_by(kCast) ? total : apply_op(group[0].op(), {total}, group[0].attrs())};
  });
}

// Pieces by their start, which do not overlap. Those that have the same place are still to be added.
using Layer = std::map<int64_t, Tensors>;

bool try_to_place(Layer& layer, const Tensor& piece, int64_t axis, int64_t start) {
  const auto end_of = [&](Layer::iterator entry) { return entry->first + entry->second[0].size(axis); };
  const int64_t end = start + piece.size(axis);
  const auto next = layer.lower_bound(start);
  const bool has_same_place = next != layer.end() && next->first == start && end_of(next) == end;
  const bool is_free =
      (next == layer.end() || end <= next->first) && (next == layer.begin() || end_of(std::prev(next)) <= start);
  if (has_same_place || is_free) layer[start].push_back(piece);
  return has_same_place || is_free;
}

// The gradients of slices along one axis become about as many assemblies as there are slices over any one element.
Tensors merge_assemblies(const Tensors& terms, int depth) {
  const auto key_of = [](const Tensor& term) {
    return is_placed_piece(term) ? Ints{term.attrs().one("axis")} : Ints();
  };
  return merge_groups(terms, key_of, [depth](const Tensors& group) {
    const int64_t axis = group[0].attrs().one("axis");
    std::vector<Layer> layers;
    for (const Tensor& term : group) {
      const auto takes_it = [&](Layer& layer) {
        return try_to_place(layer, term.input(0), axis, term.attrs().list("starts")[0]);
      };
      if (std::ranges::none_of(layers, takes_it)) takes_it(layers.emplace_back());
    }
    Tensors assemblies;
    for (const Layer& layer : layers) {
      Ints starts;
      Tensors pieces;
      for (const auto& [start, same_place] : layer) {
        starts.push_back(start);
        pieces.push_back(total_of(same_place, depth + 1));
      }
      DType dtype = pieces[0].dtype();
      for (const Tensor& piece : pieces) dtype = promote(dtype, piece.dtype());
      for (Tensor& piece : pieces) piece = astype(piece, dtype);
      assemblies.push_back(assemble(pieces, axis, starts, group[0].size(axis)));
    }
    return assemblies;
  });
}

// Whether the indices are a column that is repeated over the other two axes, as a lookup of rows has them.
bool picks_rows(const Tensor& scatter) {
  const Tensor& indices = scatter.input(1);
  return indices.made_by(kBroadcast) && indices.input(0).shape() == Shape{indices.size(1), 1};
}

// The gradients of many lookups in one table become one scatter.
Tensors merge_scatters(const Tensors& terms) {
  const auto key_of = [](const Tensor& term) {
    return term.made_by(kScatterAdd) ? Ints{term.attrs().flag("wraps"), term.attrs().flag("rechecks"), picks_rows(term)}
                                     : Ints();
  };
  return merge_groups(terms, key_of, [](const Tensors& group) {
    const bool as_rows = picks_rows(group[0]);
    Tensors updates, indices;
    for (const Tensor& term : group) {
      updates.push_back(term.input(0));
      indices.push_back(as_rows ? term.input(1).input(0) : term.input(1));
    }
    const Tensor all = concat(updates, 1);
    return Tensors{
        apply_op(kScatterAdd, {all, broadcast_to(concat(indices, as_rows ? 0 : 1), all.shape())}, group[0].attrs())};
  });
}

// Joining such a factor to others would expand it.
bool is_quantized(const Tensor& factor) {
  const Tensor* source = &factor;
  while (source->op().kind == OpKind::View) source = &source->input(0);
  return source->made_by(kDequantize);
}

// The sum of a[i] @ b[i] is one product of all a and all b, joined along the axis that is summed over.
Tensors merge_products(const Tensors& terms, bool as_transposed) {
  Tensors rest, lefts, rights;
  // Contributions arrive last use first. In forward order, the joined factors often equal a tensor that exists anyway.
  for (auto term = terms.rbegin(); term != terms.rend(); ++term) {
    const Tensor& product = as_transposed && term->made_by(kPermute) ? term->input(0) : *term;
    if (product.made_by(kMatmul) && product.rank() == 2 && product.is(*term) != as_transposed &&
        product.input(1).size(0) < kShallowProduct && std::ranges::none_of(product.inputs(), is_quantized)) {
      lefts.push_back(transposed(product.input(0)));
      rights.push_back(product.input(1));
    } else {
      rest.push_back(*term);
    }
  }
  if (lefts.size() < 3) return terms;
  const Tensor joined = matmul(swapaxes(concat(lefts, 0), 0, 1), concat(rights, 0));
  rest.push_back(as_transposed ? transposed(joined) : joined);
  return rest;
}

// What has been added stays in float32: part of a total may overflow 16 bits although the whole does not.
Tensor total_of(const Tensors& contributions, int depth) {
  if (contributions.size() == 1) return contributions[0];
  Tensors terms = contributions;
  const auto take_if_fewer = [&](Tensors merged) {
    if (merged.size() < terms.size()) terms = std::move(merged);
  };
  if (depth < kMostNesting) {
    take_if_fewer(merge_wrapped(terms, depth));
    take_if_fewer(merge_scatters(terms));
    terms = merge_assemblies(terms, depth);
  }
  terms = merge_products(merge_products(terms, false), true);
  Tensor total = terms.size() > 1 ? as_float32(terms[0]) : terms[0];
  for (size_t i = 1; i < terms.size(); ++i) total = total + terms[i];
  return total;
}

}  // namespace

Tensor sum_contributions(const Tensors& contributions) {
  return astype(total_of(contributions, 0), contributions[0].dtype());
}

}  // namespace gradloom
