//! Chooses a form of the grouped products' CUDA kernels, and launches it.

use std::sync::Once;

use candle_core::{DType, Result, Tensor};

use super::Dispatch;
use super::dispatch::TILE;
use super::grouped::{OP, matrix_of};
use crate::cuda::{Argument, Gpu, Grid, TensorMap, address, address_or_null};
use crate::{Target, check};

const OVER_ROWS: &str = "over_rows";

pub(super) fn multiply(
    gpu: &Gpu,
    order: &Dispatch,
    x: &Tensor,
    matrices: &Tensor,
    biases: Option<&Tensor>,
    out: &Target,
) -> Result<()> {
    let is_down = check::rows(OP, "a matrix", &matrix_of(matrices, 0)?).is_ok();
    let (form, b) = if is_down { ("down", matrices.clone()) } else { ("along", matrices.transpose(1, 2)?) };
    launch(gpu, form, &Grouped { bias: address_or_null(biases)?, ..Grouped::new(order, x, &b, out)? }, x)
}

pub(super) fn sum_products(gpu: &Gpu, order: &Dispatch, a: &Tensor, b: &Tensor, out: &Target) -> Result<()> {
    launch(gpu, OVER_ROWS, &Grouped::new(order, a, b, out)?, a)
}

/// The operands have the type of `like`.
fn launch(gpu: &Gpu, form: &str, problem: &Grouped, like: &Tensor) -> Result<()> {
    let (out, groups) = (&problem.out, problem.groups as usize);
    let down = (out.rows as usize).div_ceil(TILE) * if form == OVER_ROWS { groups } else { 1 };
    let tiles = |width: usize| down * (out.columns as usize).div_ceil(width);
    if like.dtype() == DType::F32 || !problem.suits_tensor_cores() {
        return gpu.kernel("grouped_general", form, [like]).launch(Grid::new(tiles(64), 256), &[problem]);
    }
    let [mma, hopper] = match like.dtype() {
        DType::F16 => ["grouped_f16_mma", "grouped_f16_sm90"],
        _ => ["grouped_mma", "grouped_sm90"],
    };
    if gpu.capability() != (9, 0) {
        return gpu
            .kernel(mma, form, [])
            .launch(Grid { shared_bytes: 96 << 10, ..Grid::new(tiles(128), 256) }, &[problem]);
    }
    let grid = Grid { shared_bytes: 193 << 10, ..Grid::new(tiles(256).min(gpu.multiprocessors()), 384) };
    gpu.kernel(hopper, form, []).launch(grid, &[problem, &Maps([problem.a.map(groups)?, problem.b.map(groups)?])])
}

/// `Operand` of `cuda/grouped.cuh`.
#[repr(C)]
struct Operand {
    data: u64,
    stride: usize,
    group_stride: usize,
    rows: i32,
    columns: i32,
}

impl Operand {
    /// A row view, or one for each group.
    fn of(tensor: &Tensor) -> Result<Self> {
        let (first, group_stride) =
            if tensor.rank() == 3 { (matrix_of(tensor, 0)?, tensor.stride()[0]) } else { (tensor.clone(), 0) };
        let check::Rows { count, width, stride } = check::rows(OP, "an operand", &first)?;
        Ok(Self { data: address(tensor)?, stride, group_stride, rows: count as i32, columns: width as i32 })
    }

    fn map(&self, groups: usize) -> Result<TensorMap> {
        let (rows, columns) = (self.rows as usize, self.columns as usize);
        let last = if self.group_stride == 0 { (1, rows * self.stride) } else { (groups, self.group_stride) };
        TensorMap::new(self.data, columns, [(rows, self.stride), last], [64, 1])
    }
}

/// `Grouped` of `cuda/grouped.cuh`.
#[repr(C)]
struct Grouped {
    a: Operand,
    b: Operand,
    out: Operand,
    bias: u64,
    starts: u64,
    tile_groups: u64,
    groups: i32,
    accumulate: bool,
    is_out_f32: bool,
}

impl Argument for Grouped {}

impl Grouped {
    fn new(order: &Dispatch, a: &Tensor, b: &Tensor, out: &Target) -> Result<Self> {
        Ok(Self {
            a: Operand::of(a)?,
            b: Operand::of(b)?,
            out: Operand::of(&out.tensor)?,
            bias: 0,
            starts: address(&order.starts)?,
            tile_groups: address(&order.tile_experts)?,
            groups: order.experts as i32,
            accumulate: out.accumulate,
            is_out_f32: out.tensor.dtype() == DType::F32,
        })
    }

    fn suits_tensor_cores(&self) -> bool {
        let is_aligned = |own: &Operand| {
            own.data.is_multiple_of(16)
                && own.columns > 0
                && (own.stride | own.group_stride | own.columns as usize).is_multiple_of(8)
        };
        let suits = [&self.a, &self.b, &self.out].into_iter().all(is_aligned) && self.bias.is_multiple_of(4);
        if !suits {
            static SAID: Once = Once::new();
            SAID.call_once(|| {
                tracing::warn!(
                    "some of the experts' products run without tensor cores, many times slower: a width of theirs, or \
                     LoRA's rank, is not a multiple of 8"
                )
            });
        }
        suits
    }
}

/// `Maps` of `cuda/grouped_sm90.cu`.
#[repr(C)]
struct Maps([TensorMap; 2]);

impl Argument for Maps {}
