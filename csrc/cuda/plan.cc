#include "cuda/plan.h"

#include "cuda/passes.h"

namespace jax_deform::cuda {
namespace {

Plan Describe(const Pass& chosen, const Pass& preferred) {
  return {chosen.name,
          {{"launches", chosen.launches},
           {"can_round_dx", chosen.can_round_dx},
           {"fixed_bytes", chosen.workspace.fixed},
           {"bytes_per_example", chosen.workspace.per_example},
           {"bytes_per_image", chosen.workspace.per_image},
           {"bytes_per_pixel", chosen.workspace.per_pixel},
           {"slab_bytes_per_image", preferred.workspace.per_example + preferred.workspace.per_image},
           {"slab_bytes_per_pixel", preferred.workspace.per_pixel}}};
}

}  // namespace

Plan MakePlan(const Geometry& geometry, const std::function<Buffer(const char*)>& get, size_t shard_rank,
              BackwardOptions options, int64_t workspace_bytes) {
  const BackwardBuffers buffers{{get("x"), get("offset"), get("mask"), get("dx"), get("doffset"), get("dmask")},
                                get("cotangent"),
                                get("dx_so_far"),
                                get("columns")};
  const Placement placement{shard_rank, nullptr};
  if (!buffers.cotangent) {
    const Pass pass = ChooseForward(BindForward(geometry, buffers, buffers.columns, placement));
    return Describe(pass, pass);
  }
  const Gather gather = BindBackward(geometry, buffers, placement, options);
  return Describe(ChooseBackward(gather, workspace_bytes), PreferredBackward(gather));
}

}  // namespace jax_deform::cuda
