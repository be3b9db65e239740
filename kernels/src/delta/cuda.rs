//! Chooses a form of the delta rule's CUDA kernels, and launches it.

use std::sync::Once;

use candle_core::{DType, Result, Tensor, bail};

use super::{CHUNK, DeltaRule, DeltaSaved, Gates, OP, PREPARED, Sizes, States, WALKED, WIDEST};
use crate::cuda::{Argument, Gpu, Grid, HeadView, address, address_or_null};
use crate::sum_rows::sum_rows;
use crate::{Qkv, Target, empty};

/// What the tensor cores' forward leaves for each chunk and head.
pub(super) struct Chunks {
    count: usize,
    /// u32: each chunk's first token and length, then each sample's first chunk, then their number.
    table: Tensor,
    prepared: Tensor,
    walked: Tensor,
}

pub(super) fn forward(
    gpu: &Gpu,
    rule: &DeltaRule,
    sizes: Sizes,
    gates: &Gates,
    [before, after]: States,
) -> Result<(Tensor, Option<Chunks>)> {
    let like = &rule.qkv.v;
    let out = empty(like.shape(), like.dtype(), like.device())?;
    let (first_state, last_state) = (address_or_null(before)?, address_or_null(after)?);
    let problem = Problem { first_state, last_state, ..Problem::new(rule, sizes, gates, &out)? };
    if like.dtype() == DType::F32 || !problem.suits_tensor_cores() {
        let kernel = gpu.kernel("delta_general", "forward", [like]);
        return kernel.launch(by_heads(sizes, sizes.value_dim, 32, 0), &[&problem]).map(|()| (out, None));
    }
    let (mut spans, mut first_chunks, mut start) = (Vec::new(), vec![0], 0);
    for &length in rule.runs.lengths.iter() {
        spans.extend((0..length).step_by(CHUNK).flat_map(|at| [start + at, CHUNK.min(length - at)]));
        first_chunks.push(spans.len() / 2);
        start += length;
    }
    let (count, table) = (spans.len() / 2, Vec::from_iter(spans.into_iter().chain(first_chunks).map(|at| at as u32)));
    let new = |len: usize| empty(count * sizes.heads * len, like.dtype(), like.device());
    let table = crate::memory::upload(&table, like.device())?;
    let chunks = Chunks { count, table, prepared: new(PREPARED)?, walked: new(WALKED)? };
    chunks.launch(gpu, "prepare", chunks.all_at_once(sizes, 32), &problem, None)?;
    chunks.launch(gpu, "forward", by_heads(sizes, 2, 128, 90), &problem, None)?;
    Ok((out, Some(chunks)))
}

pub(super) fn backward(
    gpu: &Gpu,
    rule: &DeltaRule,
    sizes: Sizes,
    saved: &DeltaSaved,
    d_out: &Tensor,
    grads: &Qkv,
) -> Result<Gates> {
    let (Sizes { tokens, heads, key_dim, .. }, d_gates) = (sizes, Gates::empty(sizes, d_out)?);
    let with_results = |[dq, dk, strengths, log_decays]: [&Tensor; 4]| {
        Result::Ok(Problem {
            grads: [HeadView::of(dq, key_dim)?, HeadView::of(dk, key_dim)?, HeadView::of(&grads.v, sizes.value_dim)?],
            d_gates: [address(log_decays)?, address(strengths)?],
            ..Problem::new(rule, sizes, &saved.gates, d_out)?
        })
    };
    let results = [&grads.q, &grads.k, &d_gates.strengths, &d_gates.log_decays];
    let problem = with_results(results)?;
    if let Some(chunks) = saved.chunks.as_ref().filter(|_| problem.suits_tensor_cores()) {
        if chunks.count != rule.runs.lengths.iter().map(|length| length.div_ceil(CHUNK)).sum::<usize>() {
            bail!("{OP}: what the forward saved is of other samples")
        }
        let back = empty(chunks.walked.shape(), d_out.dtype(), d_out.device())?;
        chunks.launch(gpu, "state_grad", by_heads(sizes, 2, 128, 90), &problem, Some(&back))?;
        return chunks
            .launch(gpu, "input_grad", chunks.all_at_once(sizes, 97), &problem, Some(&back))
            .map(|()| d_gates);
    }
    let parts = sizes.value_dim.min(8);
    let new = |width: usize| empty((parts * tokens, heads * width), DType::F32, d_out.device());
    let (history, partials) = (new(key_dim)?, [new(key_dim)?, new(key_dim)?, new(1)?, new(1)?]);
    let kernel = gpu.kernel("delta_general", "backward", [d_out]);
    kernel.launch(by_heads(sizes, parts, 32, 0), &[&with_results(partials.each_ref())?, &history, &tokens])?;
    for (partials, result) in partials.iter().zip(results) {
        let sum = Target { tensor: empty(result.shape(), result.dtype(), result.device())?, accumulate: false };
        sum_rows(&partials.reshape((parts, result.elem_count()))?, &sum)?;
        Target { tensor: result.clone(), accumulate: false }.store_rows(&sum.tensor)?;
    }
    Ok(d_gates)
}

fn by_heads(sizes: Sizes, parts: usize, threads: usize, shared_kib: usize) -> Grid {
    Grid { blocks: [sizes.samples * sizes.heads, parts, 1], threads, shared_bytes: shared_kib << 10 }
}

impl Chunks {
    fn all_at_once(&self, sizes: Sizes, shared_kib: usize) -> Grid {
        Grid { shared_bytes: shared_kib << 10, ..Grid::new(self.count * sizes.heads, 128) }
    }

    fn launch(&self, gpu: &Gpu, name: &str, grid: Grid, problem: &Problem, back: Option<&Tensor>) -> Result<()> {
        let (table, file) =
            (address(&self.table)?, if self.walked.dtype() == DType::F16 { "delta_f16_mma" } else { "delta_mma" });
        let (prepared, walked) = (address(&self.prepared)?, address(&self.walked)?);
        let own = Addresses([table, table + 8 * self.count as u64, prepared, walked, address_or_null(back)?]);
        gpu.kernel(file, name, []).launch(grid, &[problem, &own])
    }
}

/// `Chunks` of `cuda/delta_mma.cu`.
#[repr(C)]
struct Addresses([u64; 5]);

impl Argument for Addresses {}

/// `Delta` of `cuda/delta.cuh`.
#[derive(Default)]
#[repr(C)]
struct Problem {
    operands: [HeadView; 4],
    grads: [HeadView; 3],
    gates: [u64; 2],
    d_gates: [u64; 2],
    first_state: u64,
    last_state: u64,
    starts: u64,
    heads: i32,
    group: i32,
}

impl Argument for Problem {}

impl Problem {
    fn new(rule: &DeltaRule, sizes: Sizes, gates: &Gates, out: &Tensor) -> Result<Self> {
        let (of_keys, of_values) =
            (|view| HeadView::of(view, sizes.key_dim), |view| HeadView::of(view, sizes.value_dim));
        Ok(Self {
            operands: [of_keys(&rule.qkv.q)?, of_keys(&rule.qkv.k)?, of_values(&rule.qkv.v)?, of_values(out)?],
            gates: [address(&gates.log_decays)?, address(&gates.strengths)?],
            starts: address(&rule.runs.starts)?,
            heads: sizes.heads as i32,
            group: sizes.group as i32,
            ..Self::default()
        })
    }

    fn suits_tensor_cores(&self) -> bool {
        let suits = self.operands.iter().chain(&self.grads).all(|view| view.is_aligned() && view.width() <= WIDEST);
        if !suits {
            static SAID: Once = Once::new();
            SAID.call_once(|| {
                tracing::warn!(
                    "the delta rule runs without tensor cores, many times slower: its heads' sizes are not multiples \
                     of 8 up to {WIDEST}"
                )
            });
        }
        suits
    }
}
