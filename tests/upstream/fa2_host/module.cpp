// Upstream's host code, unchanged. Where it would launch a kernel, its parameters go to fake_fa2.py.
#include "flash_api.cpp"

#define VALUE(name) fields[#name] = params.name;
#define ADDRESS(name) fields[#name] = reinterpret_cast<uintptr_t>(params.name);
#define TENSOR(name) ADDRESS(name##_ptr) VALUE(name##_batch_stride) VALUE(name##_row_stride) VALUE(name##_head_stride)

namespace FLASH_NAMESPACE {

static py::dict fields_of(Flash_fwd_params &params) {
    py::dict fields;
    TENSOR(q) TENSOR(k) TENSOR(v) TENSOR(o)
    VALUE(b) VALUE(h) VALUE(h_k) VALUE(d) VALUE(seqlen_q) VALUE(seqlen_k) VALUE(total_q) VALUE(is_bf16)
    VALUE(is_causal) VALUE(window_size_left) VALUE(window_size_right) VALUE(scale_softmax) VALUE(softcap)
    VALUE(p_dropout) VALUE(unpadded_lse) VALUE(seqlenq_ngroups_swapped) VALUE(is_seqlens_k_cumulative)
    VALUE(page_block_size) VALUE(block_table_batch_stride)
    ADDRESS(cu_seqlens_q) ADDRESS(cu_seqlens_k) ADDRESS(block_table) ADDRESS(softmax_lse_ptr)
    ADDRESS(alibi_slopes_ptr) ADDRESS(rng_state)
    fields["seed"] = params.philox_args.seed;
    return fields;
}

static void launch(const char *kernel, py::dict fields) { py::module_::import("fake_fa2").attr(kernel)(**fields); }

template <typename, int, bool> void run_mha_fwd_(Flash_fwd_params &params, cudaStream_t) {
    launch("forward", fields_of(params));
}

template <typename, int, bool> void run_mha_fwd_splitkv_dispatch(Flash_fwd_params &params, cudaStream_t) {
    launch("forward", fields_of(params));
}

template <typename, int, bool> void run_mha_bwd_(Flash_bwd_params &params, cudaStream_t) {
    py::dict fields = fields_of(params);
    TENSOR(do) TENSOR(dq) TENSOR(dk) TENSOR(dv)
    launch("backward", fields);
}

}  // namespace FLASH_NAMESPACE
