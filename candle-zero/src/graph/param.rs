//! The handle through which a layer reaches a sharded tensor.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Result, Shape, Tensor, bail};
use candle_nn::{Init, VarBuilder};
use candle_zero_kernels::Target;
use candle_zero_kernels::fp8::Records;

use super::{Runtime, loading};
use crate::parameters::{Declared, Experts, Home};

/// A sharded tensor, for code that writes its own backward as a [`Block`](crate::Block).
///
/// It joins the unit of its name up to the first index (`model.layers.3`), or the root unit if there is no index.
#[derive(Clone)]
pub struct Param {
    pub(crate) runtime: Arc<Runtime>,
    /// Several if it stands for adjacent matrices, stacked.
    pub(crate) ids: Range<usize>,
    shape: Shape,
    trainable: bool,
    /// Of a matrix that is reached through [`for_tiles`](Self::for_tiles) alone.
    tile_rows: Option<usize>,
    /// Which of such a matrix's tiles this is.
    tile: usize,
}

impl std::fmt::Debug for Param {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "Param({:?})", self.shape)
    }
}

impl Param {
    pub(crate) fn new(runtime: &Arc<Runtime>, id: usize, declared: &Declared) -> Self {
        let Declared { shape, trainable, .. } = declared;
        Self {
            runtime: runtime.clone(),
            ids: id..id + 1,
            shape: shape.clone(),
            trainable: *trainable,
            tile_rows: None,
            tile: 0,
        }
    }

    /// Declares a tensor that is reached through this handle alone. `vb` must be the engine's.
    pub fn load(vb: &VarBuilder, shape: impl Into<Shape>, name: &str, init: Init) -> Result<Self> {
        let Some(param) = Self::claim(&vb.get_with_hints(shape, name, init)?) else {
            bail!("{name} belongs to a fused layer, which must be built inside `Engine::load`")
        };
        param.declare(|declared| declared.var = None);
        Ok(param)
    }

    /// The handle of a tensor that the loading engine gave out, with the promise to gather it before each use.
    /// `None` for any other tensor, and when no engine is loading on this thread.
    pub fn claim(tensor: &Tensor) -> Option<Self> {
        let runtime = loading::current()?;
        let registry = &mut *runtime.registry.lock();
        let id = *registry.by_tensor.get(&tensor.id())?;
        let declared = &mut registry.params[id];
        if declared.home == Home::Unclaimed {
            declared.home = Home::ByName;
        }
        Some(Self::new(&runtime, id, declared))
    }

    /// Claims all of a layer's tensors, or none if any is not the engine's: the others then stay gathered.
    pub fn claim_all<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Vec<Self> {
        let claims: Vec<Option<Self>> = tensors.into_iter().map(Self::claim).collect();
        if claims.iter().all(Option::is_some) {
            return claims.into_iter().flatten().collect();
        }
        claims.into_iter().flatten().for_each(|param| drop(param.in_root()));
        Vec::new()
    }

    /// Changes the declaration while the model is being built, and says whether it still is.
    fn declare(&self, change: impl FnOnce(&mut Declared)) -> bool {
        let mut registry = self.runtime.registry.lock();
        if !registry.closed {
            change(&mut registry.params[self.ids.start]);
        }
        !registry.closed
    }

    /// While loading: puts the tensor into the unit with this name.
    pub fn in_unit(self, unit: &str) -> Self {
        self.declare(|declared| declared.home = Home::Unit(unit.to_owned()));
        self
    }

    /// While loading: puts the tensor into the root unit, which stays gathered and is reduced once a backward.
    pub fn in_root(self) -> Self {
        self.declare(|declared| declared.home = Home::Root);
        self
    }

    /// While loading: if [`tile_rows`](crate::ZeroConfig::tile_rows) cuts this matrix, makes each tile a unit, with the
    /// promise to reach it through [`for_tiles`](Self::for_tiles) alone.
    pub fn in_tiles(mut self) -> Self {
        let rows = self
            .runtime
            .config
            .tile_rows
            .filter(|&rows| matches!(*self.dims(), [all, width] if rows < all && width > 0));
        self.tile_rows = rows.filter(|&rows| self.declare(|declared| declared.home = Home::Tiles(rows)));
        self
    }

    /// Whether [`in_tiles`](Self::in_tiles) has cut it.
    pub fn is_tiled(&self) -> bool {
        self.tile_rows.is_some()
    }

    /// Gathers each tile in turn and gives it to `work`, with its rows. In a backward, each tile's gradient is then
    /// reduced. A matrix that is not cut is its own only tile.
    pub fn for_tiles(&self, mut work: impl FnMut(Range<usize>, &Param) -> Result<()>) -> Result<()> {
        let (all, width) = self.shape.dims2()?;
        let Some(tile_rows) = self.tile_rows else { return work(0..all, self) };
        let first_unit = self.runtime.shards()?.unit_of(self.ids.start);
        let (count, is_backward) = (all.div_ceil(tile_rows), self.runtime.shards()?.backward.is_some());
        for tile in (0..count).map(|index| if is_backward { count - 1 - index } else { index }) {
            let rows = tile * tile_rows..all.min((tile + 1) * tile_rows);
            let running = self.runtime.shards()?.enter(first_unit + tile)?;
            work(rows.clone(), &Self { shape: (rows.len(), width).into(), tile_rows: None, tile, ..self.clone() })?;
            drop(running);
            self.runtime.shards()?.after_backward_of(first_unit + tile)?;
        }
        Ok(())
    }

    /// While loading: keeps a tensor from [`load`](Self::load) in f32, bf16 or f16, whatever the model computes in.
    /// [`weight`](Self::weight) then has that type, and its gradient is in f32 unless that is the compute type.
    /// One in f32 is saved so too.
    pub fn stored_as(self, dtype: DType) -> Result<Self> {
        let is_held = self.runtime.registry.lock().params[self.ids.start].var.is_some();
        if is_held || !matches!(dtype, DType::F32 | DType::BF16 | DType::F16) {
            bail!("only a tensor from `Param::load` can have a type of its own, which is f32, bf16 or f16");
        }
        self.declare(|declared| declared.format.dtype = Some(dtype));
        Ok(self)
    }

    /// While loading: every rank holds the whole tensor and its optimizer's state, as at stage 0. It is never gathered.
    pub fn replicated(self) -> Self {
        self.declare(|declared| declared.format.is_replicated = true);
        self
    }

    /// While loading: exempts the tensor from weight decay, whatever its name.
    pub fn without_decay(self) -> Self {
        self.declare(|declared| declared.role.decays = false);
        self
    }

    /// While loading: marks an embedding's or a head's matrix, which optimizers such as Muon treat apart.
    pub fn into_table(self) -> Self {
        self.declare(|declared| declared.role.is_table = true);
        self
    }

    /// While loading: marks a tensor whose tokens a router picks. It may go without a gradient in a step.
    pub fn into_routed(self) -> Self {
        self.declare(|declared| declared.role.is_routed = true);
        self
    }

    /// While loading: marks a matrix, or a stack of them, that is only multiplied with, through [`weight`](Self::weight).
    /// If it is frozen, it may then be held [quantized](crate::Weights::quantized).
    pub fn quantizable(self) -> Self {
        self.declare(|declared| declared.role.is_multiplied = true);
        self
    }

    /// While loading: keeps the products with this matrix in the compute type, under [`fp8`](crate::ZeroConfig::fp8) too.
    pub fn outside_fp8(self) -> Self {
        self.declare(|declared| declared.role.is_sensitive = true);
        self
    }

    /// Whether the engine's settings ask that products with this [`quantizable`](Self::quantizable) matrix be in FP8.
    pub fn is_multiplied_in_fp8(&self) -> bool {
        self.runtime.registry.lock().params[self.ids.start].is_multiplied_in_fp8(&self.runtime.config)
    }

    /// While loading: marks a router's tensor, or an expert's. Only a target that names it gives it an adapter.
    #[doc(hidden)]
    pub fn adapted_only_by_name(self) -> Self {
        self.declare(|declared| declared.role.is_adapted_by_name = true);
        self.into_routed()
    }

    /// While loading: marks a tensor that has the experts `held`, of a layer's `all`, along its first axis. Where
    /// [ranks share those out](crate::ZeroConfig::expert_parallel), it then stands for this rank's, and must not be read
    /// if there are none.
    #[doc(hidden)]
    pub fn of_experts(mut self, held: Range<usize>, all: usize) -> Result<Self> {
        let (group, ranks) = (&self.runtime.mesh.experts, self.runtime.config.expert_parallel);
        if ranks > all {
            bail!("{ranks} ranks cannot share out {all} experts: lower --expert-parallel-size");
        }
        let experts = Experts { held, all };
        if experts.held.len() > 1 {
            self.shape = [&[experts.of_rank(group.rank(), group.size()).len()], &self.dims()[1..]].concat().into();
        }
        if ranks > 1 {
            self.declare(|declared| (declared.format.is_shared_out, declared.experts) = (true, Some(experts)));
        }
        Ok(self.adapted_only_by_name())
    }

    /// While loading: makes the tensor a constant that is saved with the model, such as a running mean.
    pub fn frozen(mut self) -> Self {
        self.trainable &= !self.declare(|declared| declared.trainable = false);
        self
    }

    /// To be called when a layer hands out the claimed tensor itself. While loading, this ties it: it joins the root
    /// unit. Later, it is gathered, and stays so until another unit runs.
    pub fn expose(&self) -> Result<()> {
        if !self.declare(|declared| declared.home = Home::Root) {
            let unit = self.runtime.shards()?.unit_of(self.ids.start);
            self.runtime.wait_for_turn(unit)?;
            self.runtime.shards()?.enter(unit)?;
        }
        Ok(())
    }

    /// Whether its engine is running [without adapters](crate::Engine::without_adapters).
    pub fn skips_adapters(&self) -> bool {
        self.runtime.skips_adapters.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// Whether its engine is running [without FP8](crate::Engine::without_fp8).
    pub fn skips_fp8(&self) -> bool {
        self.runtime.skips_fp8.load(std::sync::atomic::Ordering::Relaxed)
    }

    /// The tensor's dimensions.
    pub fn dims(&self) -> &[usize] {
        self.shape.dims()
    }

    /// Whether it is not frozen.
    pub fn is_trainable(&self) -> bool {
        self.trainable
    }

    /// The gathered values, outside the graph. They are valid until the block's forward or backward returns. Quantized
    /// ones are dequantized by each call.
    pub fn weight(&self) -> Result<Tensor> {
        self.runtime.shards()?.weight(&self.ids, self.tile)?.reshape(&self.shape)
    }

    /// The same in FP8: as they are kept, or else quantized by each call.
    pub fn records(&self) -> Result<Records> {
        let kept = self.runtime.shards()?.records(self.ids.start)?;
        kept.map_or_else(|| self.as_records(&self.weight()?), Ok)
    }

    /// Any of the model's `values` in FP8, rounded as in all of the present step.
    #[doc(hidden)]
    pub fn as_records(&self, values: &Tensor) -> Result<Records> {
        Records::of(values, self.runtime.masks.steps())
    }

    /// In a block's backward: where the gradient goes, which the caller must then write whole. `None` if frozen.
    pub fn gradient(&self) -> Result<Option<Target>> {
        if !self.trainable {
            return Ok(None);
        }
        let Target { tensor, accumulate } = self.runtime.shards()?.gradient(&self.ids, self.tile)?;
        Ok(Some(Target { tensor: tensor.reshape(&self.shape)?, accumulate }))
    }

    /// Stacks the matrices that lie side by side in a flat buffer along their rows, so that they take one GEMM.
    pub fn stacked(matrices: &[Param]) -> Result<Vec<Param>> {
        let mut stacks = Vec::<Param>::new();
        for next in matrices {
            let (rows, columns) = next.shape.dims2()?;
            match stacks.last_mut() {
                Some(stack)
                    if (stack.ids.end, stack.dims()[1]) == (next.ids.start, columns)
                        && next.runtime.shards()?.follows_directly(next.ids.start) =>
                {
                    stack.ids.end = next.ids.end;
                    stack.shape = (stack.dims()[0] + rows, columns).into();
                }
                _ => stacks.push(next.clone()),
            }
        }
        Ok(stacks)
    }
}
