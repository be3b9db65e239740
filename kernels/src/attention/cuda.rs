//! Chooses a form of the CUDA kernels and launches its passes, which `cuda/attention.cuh` describes.

use std::sync::Once;

use candle_core::{DType, Result, Tensor, bail};

use super::tiles::TILE;
use super::{Attention, OP, Qkv, Saved, Segments};
use crate::cuda::{Argument, Gpu, Grid, HeadView, TensorMap, address, address_or_null};
use crate::empty;

/// Farther than any key is from any query.
const UNLIMITED: i32 = 1 << 30;
/// The numbers that the backward passes hand on for each query and head.
const STATISTICS: usize = 3;

pub(super) fn forward(gpu: &Gpu, attention: &Attention, qkv: &Qkv) -> Result<(Tensor, Tensor)> {
    let device = qkv.q.device();
    let output = empty(&attention.output_dims(), qkv.q.dtype(), device)?;
    let lse = empty((attention.heads, attention.queries.tokens()), DType::F32, device)?;
    let problem = Problem::new(attention, qkv, &output, &lse)?;
    launch(gpu, &problem, &qkv.q, &[Pass::Forward])?;
    Ok((output, lse))
}

pub(super) fn backward(gpu: &Gpu, attention: &Attention, saved: &Saved, grads: &Qkv) -> Result<Option<Tensor>> {
    let device = saved.output.device();
    let problem = Problem::new(attention, saved.qkv, saved.output, saved.lse)?;
    let statistics = empty(Pass::QueryGrad.items(&problem) * TILE * STATISTICS, DType::F32, device)?;
    let bias_grad = attention.bias.as_ref().map(|bias| Tensor::zeros(bias.shape(), DType::F64, device)).transpose()?;
    let problem = Problem {
        d_out: HeadView::of(saved.d_output, attention.value_dim)?,
        dq: HeadView::of(&grads.q, attention.head_dim)?,
        dk: HeadView::of(&grads.k, attention.head_dim)?,
        dv: HeadView::of(&grads.v, attention.value_dim)?,
        statistics: address(&statistics)?,
        bias_grad: bias_grad.as_ref().map_or(Ok(0), address)?,
        ..problem
    };
    launch(gpu, &problem, saved.output, &[Pass::QueryGrad, Pass::KeyGrad])?;
    if let Some(sinks) = &attention.sinks {
        let (kernel, grad) =
            (gpu.kernel("attention_general", "sink_grad", []), empty(sinks.shape(), DType::F32, device)?);
        return kernel.launch(Grid::new(attention.heads, 1024), &[&problem, &grad]).map(|()| Some(grad));
    }
    bias_grad.map(|sums| sums.to_dtype(DType::F32)).transpose()
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    QueryGrad,
    KeyGrad,
    /// Of the forms for wide heads. In the others it is part of `KeyGrad`.
    ValueGrad,
}

impl Pass {
    fn name(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::QueryGrad => "query_grad",
            Self::KeyGrad => "key_grad",
            Self::ValueGrad => "value_grad",
        }
    }

    /// Tiles times heads.
    fn items(self, problem: &Problem) -> usize {
        match self {
            Self::KeyGrad | Self::ValueGrad => problem.keys.tile_count as usize * problem.kv_heads as usize,
            _ => problem.queries.tile_count as usize * problem.heads as usize,
        }
    }

    /// The size of `Shared` in `cuda/attention_mma.cu`, rounded up.
    fn mma_shared_bytes(self, width: usize) -> usize {
        1024 * match (self, width) {
            (Self::Forward, 64) => 48,
            (_, 64) => 66,
            _ => 97,
        }
    }
}

/// Runs `passes` in the fastest form that takes the operands, which have the type and device of `like`.
fn launch(gpu: &Gpu, problem: &Problem, like: &Tensor, passes: &[Pass]) -> Result<()> {
    let widest = problem.q.width().max(problem.v.width());
    if like.dtype() == DType::F32 || !problem.suits_tensor_cores() {
        // `cuda/attention_general.cu` gives a block 32 rows and 128 columns, and stages four such arrays.
        let (parts, slices, shared_bytes) = (TILE / 32, widest.div_ceil(128), 4 * 32 * (128 + 4) * 4);
        return passes.iter().try_for_each(|pass| {
            let grid = Grid { blocks: [pass.items(problem), parts, slices], threads: 256, shared_bytes };
            gpu.kernel("attention_general", pass.name(), [like]).launch(grid, &[problem])
        });
    }

    let [mma, hopper, wide_mma, wide_hopper] = match like.dtype() {
        DType::F16 => ["attention_f16_mma", "attention_f16_sm90", "attention_wide_f16_mma", "attention_wide_f16_sm90"],
        _ => ["attention_mma", "attention_sm90", "attention_wide_mma", "attention_wide_sm90"],
    };
    let (has_bias, has_dropout, has_cap) = (problem.bias != 0, problem.token_keys != 0, problem.cap != 0.0);
    let wide_passes = [passes, if passes.contains(&Pass::KeyGrad) { &[Pass::ValueGrad] } else { &[] }].concat();
    // The copy engine takes no empty operand.
    let on_hopper = gpu.capability() == (9, 0) && problem.queries.tokens > 0 && problem.keys.tokens > 0;
    if (widest > 128 || has_cap) && (!on_hopper || has_dropout || widest > 256) {
        return wide_passes.iter().try_for_each(|pass| {
            let of = if matches!(pass, Pass::Forward | Pass::ValueGrad) { problem.v } else { problem.q };
            let grid = Grid {
                blocks: [pass.items(problem), of.width().div_ceil(256), 1],
                threads: 256,
                shared_bytes: 96 << 10,
            };
            gpu.kernel(wide_mma, pass.name(), []).launch(grid, &[problem])
        });
    }

    let width = widest.next_power_of_two().max(if has_cap { 128 } else { 64 });
    let extras = match (has_cap, has_dropout, has_bias) {
        (true, ..) => "_cap",
        (_, false, false) => "",
        (_, false, true) if on_hopper => "_bias",
        _ => "_extras",
    };
    let name = |pass: &Pass| format!("{}_{width}{extras}", pass.name());
    if !on_hopper {
        return passes.iter().try_for_each(|pass| {
            let grid = Grid { shared_bytes: pass.mma_shared_bytes(width), ..Grid::new(pass.items(problem), 256) };
            gpu.kernel(mma, &name(pass), []).launch(grid, &[problem])
        });
    }

    let (file, passes, at_once) = if width > 128 { (wide_hopper, &wide_passes[..], 32) } else { (hopper, passes, 64) };
    let maps = Maps::new(problem, at_once)?;
    let counters = Tensor::zeros(passes.len(), DType::U32, like.device())?;
    passes.iter().enumerate().try_for_each(|(index, pass)| {
        let grid = Grid { shared_bytes: 227 * 1024, ..Grid::new(pass.items(problem).min(gpu.multiprocessors()), 384) };
        gpu.kernel(file, &name(pass), []).launch(grid, &[problem, &maps, &counters.narrow(0, index, 1)?])
    })
}

#[derive(Default)]
#[repr(C)]
struct Side {
    samples: u64,
    tiles: u64,
    tile_count: i32,
    tokens: i32,
}

impl Side {
    fn of(segments: &Segments, beside: &Tensor) -> Result<Self> {
        let Some(tiles) = segments.tiles().filter(|tiles| tiles.table.device().same_device(beside.device())) else {
            bail!("{OP}: the segments were made for another device than the operands', {:?}", beside.device())
        };
        let samples = address(&tiles.table)?;
        Ok(Self {
            samples,
            tiles: samples + (segments.samples() * size_of::<[u32; 4]>()) as u64,
            tile_count: tiles.count as i32,
            tokens: segments.tokens() as i32,
        })
    }
}

/// `Problem` of `cuda/attention.cuh`.
#[derive(Default)]
#[repr(C)]
struct Problem {
    q: HeadView,
    k: HeadView,
    v: HeadView,
    out: HeadView,
    d_out: HeadView,
    dq: HeadView,
    dk: HeadView,
    dv: HeadView,
    queries: Side,
    keys: Side,
    lse: u64,
    statistics: u64,
    bias: u64,
    bias_grad: u64,
    token_keys: u64,
    sinks: u64,
    heads: i32,
    kv_heads: i32,
    radius: i32,
    min_distance: i32,
    max_distance: i32,
    place: u32,
    threshold: u32,
    scale: f32,
    keep_scale: f32,
    cap: f32,
    inverse_cap: f32,
    first_head: i32,
}

impl Argument for Problem {}

impl Problem {
    /// With the fields of the forward pass.
    fn new(attention: &Attention, qkv: &Qkv, output: &Tensor, lse: &Tensor) -> Result<Self> {
        let dropout = attention.dropout.as_ref().filter(|dropout| dropout.rate > 0.0);
        let reach = attention.window.map_or(UNLIMITED, |window| window.min(UNLIMITED as usize) as i32) - 1;
        Ok(Self {
            q: HeadView::of(&qkv.q, attention.head_dim)?,
            k: HeadView::of(&qkv.k, attention.head_dim)?,
            v: HeadView::of(&qkv.v, attention.value_dim)?,
            out: HeadView::of(output, attention.value_dim)?,
            queries: Side::of(&attention.queries, output)?,
            keys: Side::of(&attention.keys, output)?,
            lse: address(lse)?,
            bias: attention.bias.as_ref().map_or(Ok(0), address)?,
            token_keys: dropout.map_or(Ok(0), |dropout| address(&dropout.token_keys))?,
            heads: attention.heads as i32,
            kv_heads: attention.kv_heads as i32,
            sinks: address_or_null(attention.sinks.as_ref())?,
            cap: attention.cap.unwrap_or(0.0),
            inverse_cap: attention.cap.map_or(0.0, f32::recip),
            radius: attention.radius() as i32,
            min_distance: -reach,
            max_distance: if attention.causal { 0 } else { reach },
            place: dropout.map_or(0, |dropout| dropout.place),
            threshold: dropout.map_or(0, |dropout| dropout.threshold()),
            scale: attention.scale,
            keep_scale: dropout.map_or(1.0, |dropout| dropout.scale()),
            first_head: attention.first_head as i32,
            ..Self::default()
        })
    }

    /// Whether 16-bit operands suit the tensor-core forms. If not, it says why, once for each reason.
    fn suits_tensor_cores(&self) -> bool {
        const SLOW: &str = "attention runs without tensor cores, many times slower";
        let (keys, values) = (self.q.width(), self.v.width());
        if (keys | values) % 8 != 0 || (self.bias != 0 && keys.max(values) > 128) {
            static SAID: Once = Once::new();
            let limit = if self.bias != 0 { " up to 128" } else { "" };
            let size = if keys == values { keys.to_string() } else { format!("{keys} or {values}") };
            SAID.call_once(|| tracing::warn!("{SLOW}: the head size, {size}, is not a multiple of 8{limit}"));
            return false;
        }
        if ![self.q, self.k, self.v, self.out, self.d_out, self.dq, self.dk, self.dv].iter().all(HeadView::is_aligned) {
            static SAID: Once = Once::new();
            SAID.call_once(|| tracing::warn!("{SLOW}: the rows of its operands do not start at multiples of 16 bytes"));
            return false;
        }
        true
    }
}

/// `Maps` of `cuda/attention_pipeline.cuh`: q, k, v, the output and its gradient.
#[repr(C)]
struct Maps([TensorMap; 5]);

impl Argument for Maps {}

impl Maps {
    fn new(problem: &Problem, at_once: u32) -> Result<Self> {
        let map = |view: HeadView, side: &Side, heads: i32| view.map(side.tokens as usize, heads as usize, at_once);
        let of_queries = |view| map(view, &problem.queries, problem.heads);
        let of_keys = |view| map(view, &problem.keys, problem.kv_heads);
        let Problem { q, k, v, out, d_out, .. } = *problem;
        Ok(Self([of_queries(q)?, of_keys(k)?, of_keys(v)?, of_queries(out)?, of_queries(d_out)?]))
    }
}
