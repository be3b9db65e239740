//! Makes the tiles of a product in FP8, and launches it.

use candle_core::{DType, Result, Tensor};

use super::product::OP;
use super::rows::cuda::Rows;
use super::{BLOCK, Matrices};
use crate::cuda::{Argument, Gpu, Grid, TensorMap, address, address_or_null};
use crate::{Dispatch, Target, check, empty, profile};

/// Four stages of three tiles, two slots for each of eight warps, and the barriers.
const SHARED_BYTES: usize = 225 << 10;

struct Tiles {
    codes: Tensor,
    scales: Tensor,
    /// Their number along the terms.
    depth: usize,
}

impl Tiles {
    /// The `kernel` takes the `arguments` and then where to write, with a block for each tile of each matrix.
    fn new(
        gpu: &Gpu,
        kernel: &str,
        [matrices, outputs, terms]: [usize; 3],
        beside: &Tensor,
        arguments: &[&dyn Argument],
    ) -> Result<Self> {
        let (_span, depth) = (profile::op("fp8_tiles"), terms.div_ceil(BLOCK));
        let each = outputs.div_ceil(BLOCK) * depth;
        let codes = empty((matrices * each).max(1) * BLOCK * BLOCK, DType::U8, beside.device())?;
        let scales = empty((matrices * each).max(1), DType::F32, beside.device())?;
        let grid = Grid { blocks: [each, matrices, 1], threads: 256, shared_bytes: 0 };
        gpu.kernel("fp8_tiles_sm90", kernel, []).launch(grid, &[arguments, &[&codes, &scales]].concat())?;
        Ok(Self { codes, scales, depth })
    }
}

pub(super) fn multiply(
    gpu: &Gpu,
    matrices: &Matrices,
    x: &Tensor,
    transposed: bool,
    order: Option<&Dispatch>,
    addend: Option<&Tensor>,
    out: &Target,
) -> Result<()> {
    let (Matrices { records, shape: (groups, rows, columns) }, turns) = (matrices, !transposed);
    let size = if transposed { [*groups, *rows, *columns] } else { [*groups, *columns, *rows] };
    let arguments: [&dyn Argument; 5] = [&records.bytes, &records.first, &(*rows as i32), &(*columns as i32), &turns];
    let tiles = Tiles::new(gpu, "of_records", size, x, &arguments)?;
    Launch { gpu, a: x, tiles, order, addend, over_rows: false }.run(out)
}

pub(super) fn sum_products(
    gpu: &Gpu,
    a: &Tensor,
    b: &Tensor,
    order: Option<&Dispatch>,
    spread: Option<&Dispatch>,
    out: &Target,
) -> Result<()> {
    let (rows, (groups, height, width)) = (a.dim(0)?, out.tensor.dims3()?);
    if rows == 0 {
        return if out.accumulate { Ok(()) } else { crate::fill(&out.tensor, 0.0) };
    }
    let (pairs, each) = (spread.map(|order| &order.pair_of_row), spread.map_or(1, |order| order.each as u32));
    let arguments: [&dyn Argument; 5] = [&Rows::of(a)?, &Rows::of(b)?, &(rows as i32), &pairs, &each];
    let tiles = Tiles::new(gpu, "of_rows", [1, width, rows], a, &arguments)?;
    let out = Target { tensor: out.tensor.reshape((groups * height, width))?, ..*out };
    Launch { gpu, a, tiles, order, addend: None, over_rows: true }.run(&out)
}

struct Launch<'a> {
    gpu: &'a Gpu,
    a: &'a Tensor,
    tiles: Tiles,
    order: Option<&'a Dispatch>,
    addend: Option<&'a Tensor>,
    over_rows: bool,
}

impl Launch<'_> {
    /// `out` is a row view, in which the groups' results follow each other. The copy engine takes only aligned rows, so
    /// any others pass through a copy that has them.
    fn run(self, out: &Target) -> Result<()> {
        let is_aligned = |own: &Tensor| -> Result<bool> {
            let check::Rows { width, stride, .. } = check::rows(OP, "out", own)?;
            Ok(address(own)?.is_multiple_of(16) && (width | stride).is_multiple_of(8))
        };
        if out.tensor.elem_count() == 0 {
            return Ok(());
        }
        if is_aligned(&out.tensor)? && self.addend.map_or(Ok(true), is_aligned)? {
            return self.run_aligned(self.addend, out);
        }
        let width = out.tensor.dim(1)?;
        let padded = |own: &Tensor| empty((own.dim(0)?, width.next_multiple_of(8)), own.dtype(), own.device());
        let (addend, result) = (self.addend.map(padded).transpose()?, padded(&out.tensor)?);
        if let Some((from, to)) = self.addend.zip(addend.as_ref()) {
            Target { tensor: to.narrow(1, 0, width)?, accumulate: false }.store_rows(from)?;
        }
        self.run_aligned(addend.as_ref(), &Target { tensor: result.clone(), accumulate: false })?;
        out.store_rows(&result.narrow(1, 0, width)?)
    }

    fn run_aligned(&self, addend: Option<&Tensor>, out: &Target) -> Result<()> {
        let (Self { gpu, a, tiles, order, over_rows, .. }, dtype) = (self, out.tensor.dtype());
        let _span = profile::op(if *over_rows { "fp8_matmul_over_rows" } else { "fp8_matmul" });
        let (check::Rows { count, width, stride }, groups) =
            (check::rows(OP, "out", &out.tensor)?, order.map_or(1, |order| order.experts));
        let results = if *over_rows { groups } else { 1 };
        let (rows, (tokens, bytes)) = (count / results, a.dims2()?);
        let product = Product {
            a: Rows::of(a)?,
            tiles: address(&tiles.codes)?,
            tile_scales: address(&tiles.scales)?,
            addend: address_or_null(addend)?,
            addend_strides: if order.is_some() { [0, width] } else { [width, 0] },
            starts: address_or_null(order.map(|order| &order.starts))?,
            tile_groups: address_or_null(order.map(|order| &order.tile_experts))?,
            sizes: [groups, rows, width, tiles.depth].map(|size| size as i32),
            accumulate: out.accumulate,
            is_out_f32: dtype == DType::F32,
        };
        let maps = Maps([
            // In pairs of bytes, and without the scales.
            TensorMap::new(
                product.a.data,
                (bytes - BLOCK) / 2,
                [(tokens, bytes / 2), (1, tokens * bytes / 2)],
                [128, 1],
            )?,
            TensorMap::of_type(
                dtype,
                address(&out.tensor)?,
                width,
                [(rows, stride), (results, rows * stride)],
                [16, 1],
            )?,
        ]);
        let clusters = (results * rows.div_ceil(256) * width.div_ceil(256)).min(gpu.multiprocessors() / 2);
        let kernel = gpu.kernel("fp8_product_sm90", if *over_rows { "over_rows" } else { "along" }, []);
        kernel.launch(Grid { shared_bytes: SHARED_BYTES, ..Grid::new(2 * clusters, 384) }, &[&product, &maps])
    }
}

/// `Product` of `cuda/fp8_product_sm90.cu`.
#[repr(C)]
struct Product {
    a: Rows,
    tiles: u64,
    tile_scales: u64,
    addend: u64,
    addend_strides: [usize; 2],
    starts: u64,
    tile_groups: u64,
    sizes: [i32; 4],
    accumulate: bool,
    is_out_f32: bool,
}

impl Argument for Product {}

#[repr(C)]
struct Maps([TensorMap; 2]);

impl Argument for Maps {}
