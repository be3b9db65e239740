//! Chooses a form of the CUDA kernels and launches its passes, which `cuda/attention.cuh` describes.

use std::sync::Once;

use candle_core::{DType, Result, Tensor, bail};

use super::tensor_map::TensorMap;
use super::tiles::TILE;
use super::{Attention, OP, Qkv, Saved, Segments};
use crate::cuda::{Argument, Gpu, Grid, address};
use crate::{check, empty};

/// Farther than any key is from any query.
const UNLIMITED: i32 = 1 << 30;
/// The numbers that the backward passes hand on for each query and head.
const STATISTICS: usize = 3;

pub(super) fn forward(gpu: &Gpu, attention: &Attention, qkv: &Qkv) -> Result<(Tensor, Tensor)> {
    let device = qkv.q.device();
    let output = empty(qkv.q.shape(), qkv.q.dtype(), device)?;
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
        d_out: View::of(saved.d_output)?,
        dq: View::of(&grads.q)?,
        dk: View::of(&grads.k)?,
        dv: View::of(&grads.v)?,
        statistics: address(&statistics)?,
        bias_grad: bias_grad.as_ref().map_or(Ok(0), address)?,
        ..problem
    };
    launch(gpu, &problem, saved.output, &[Pass::QueryGrad, Pass::KeyGrad])?;
    bias_grad.map(|sums| sums.to_dtype(DType::F32)).transpose()
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    QueryGrad,
    KeyGrad,
}

impl Pass {
    fn name(self) -> &'static str {
        match self {
            Self::Forward => "forward",
            Self::QueryGrad => "query_grad",
            Self::KeyGrad => "key_grad",
        }
    }

    /// Tiles times heads.
    fn items(self, problem: &Problem) -> usize {
        match self {
            Self::KeyGrad => problem.keys.tile_count as usize * problem.kv_heads as usize,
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
    let head_dim = problem.head_dim as usize;
    if like.dtype() == DType::F32 || !problem.suits_tensor_cores() {
        // `cuda/attention_general.cu` gives a block 32 rows and 128 columns, and stages four such arrays.
        let (parts, slices, shared_bytes) = (TILE / 32, head_dim.div_ceil(128), 4 * 32 * (128 + 4) * 4);
        return passes.iter().try_for_each(|pass| {
            let grid = Grid { blocks: [pass.items(problem), parts, slices], threads: 256, shared_bytes };
            gpu.kernel("attention_general", pass.name(), [like]).launch(grid, &[problem])
        });
    }

    let [mma, hopper] = match like.dtype() {
        DType::F16 => ["attention_f16_mma", "attention_f16_sm90"],
        _ => ["attention_mma", "attention_sm90"],
    };
    let width = head_dim.next_multiple_of(64);
    let extras = if problem.bias != 0 || problem.token_keys != 0 { "_extras" } else { "" };
    let name = |pass: &Pass, extras: &str| format!("{}_{width}{extras}", pass.name());
    // The copy engine takes no empty operand.
    if gpu.capability() != (9, 0) || problem.queries.tokens == 0 || problem.keys.tokens == 0 {
        return passes.iter().try_for_each(|pass| {
            let grid = Grid { shared_bytes: pass.mma_shared_bytes(width), ..Grid::new(pass.items(problem), 256) };
            gpu.kernel(mma, &name(pass, extras), []).launch(grid, &[problem])
        });
    }

    let extras = if problem.bias != 0 && problem.token_keys == 0 { "_bias" } else { extras };
    let maps = Maps::new(problem)?;
    let counters = Tensor::zeros(passes.len(), DType::U32, like.device())?;
    passes.iter().enumerate().try_for_each(|(index, pass)| {
        let grid = Grid { shared_bytes: 227 * 1024, ..Grid::new(pass.items(problem).min(gpu.multiprocessors()), 384) };
        gpu.kernel(hopper, &name(pass, extras), []).launch(grid, &[problem, &maps, &counters.narrow(0, index, 1)?])
    })
}

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct View {
    data: u64,
    stride: usize,
}

impl View {
    fn of(tensor: &Tensor) -> Result<Self> {
        Ok(Self { data: address(tensor)?, stride: check::rows(OP, "an operand", tensor)?.stride })
    }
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
    q: View,
    k: View,
    v: View,
    out: View,
    d_out: View,
    dq: View,
    dk: View,
    dv: View,
    queries: Side,
    keys: Side,
    lse: u64,
    statistics: u64,
    bias: u64,
    bias_grad: u64,
    token_keys: u64,
    heads: i32,
    kv_heads: i32,
    head_dim: i32,
    radius: i32,
    min_distance: i32,
    max_distance: i32,
    place: u32,
    threshold: u32,
    scale: f32,
    keep_scale: f32,
    first_head: i32,
}

impl Argument for Problem {}

impl Problem {
    /// With the fields of the forward pass.
    fn new(attention: &Attention, qkv: &Qkv, output: &Tensor, lse: &Tensor) -> Result<Self> {
        let dropout = attention.dropout.as_ref().filter(|dropout| dropout.rate > 0.0);
        let reach = attention.window.map_or(UNLIMITED, |window| window.min(UNLIMITED as usize) as i32) - 1;
        Ok(Self {
            q: View::of(&qkv.q)?,
            k: View::of(&qkv.k)?,
            v: View::of(&qkv.v)?,
            out: View::of(output)?,
            queries: Side::of(&attention.queries, output)?,
            keys: Side::of(&attention.keys, output)?,
            lse: address(lse)?,
            bias: attention.bias.as_ref().map_or(Ok(0), address)?,
            token_keys: dropout.map_or(Ok(0), |dropout| address(&dropout.token_keys))?,
            heads: attention.heads as i32,
            kv_heads: attention.kv_heads as i32,
            head_dim: attention.head_dim as i32,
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
        let head_dim = self.head_dim;
        if head_dim % 8 != 0 || head_dim > 128 {
            static SAID: Once = Once::new();
            SAID.call_once(|| tracing::warn!("{SLOW}: the head size, {head_dim}, is not a multiple of 8 up to 128"));
            return false;
        }
        let views = [self.q, self.k, self.v, self.out, self.d_out, self.dq, self.dk, self.dv];
        if views.iter().any(|view| view.data % 16 != 0 || view.stride % 8 != 0) {
            static SAID: Once = Once::new();
            SAID.call_once(|| tracing::warn!("{SLOW}: the rows of its operands do not start at multiples of 16 bytes"));
            return false;
        }
        true
    }
}

/// `Maps` of `cuda/attention_sm90.cu`: q, k, v, the output and its gradient.
#[repr(C)]
struct Maps([TensorMap; 5]);

impl Argument for Maps {}

impl Maps {
    fn new(problem: &Problem) -> Result<Self> {
        let map = |view: View, side: &Side, heads: i32| match view.data {
            0 => Ok(TensorMap::UNUSED),
            _ => TensorMap::new(view.data, [side.tokens, heads, problem.head_dim].map(|dim| dim as usize), view.stride),
        };
        let of_queries = |view| map(view, &problem.queries, problem.heads);
        let of_keys = |view| map(view, &problem.keys, problem.kv_heads);
        let Problem { q, k, v, out, d_out, .. } = *problem;
        Ok(Self([of_queries(q)?, of_keys(k)?, of_keys(v)?, of_queries(out)?, of_queries(d_out)?]))
    }
}
