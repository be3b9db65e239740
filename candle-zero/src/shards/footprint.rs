//! What a model's state takes, by kind and place, from the layouts and places that the engine itself uses.

use candle_core::DType;

use crate::config::{Placement, Stage, ZeroConfig};
use crate::offload::{LANES, chunk_len};
use crate::parameters::{Blueprint, ROOT};

/// Bytes in each place.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct Bytes {
    /// On the rank's device, which may be the CPU.
    pub device: u64,
    /// Offloaded to host memory, or passing through it.
    pub host: u64,
    /// Offloaded to disk.
    pub disk: u64,
}

impl Bytes {
    fn add(&mut self, place: Placement, elements: usize, size: usize) {
        let sum = match place {
            Placement::Device => &mut self.device,
            Placement::Host => &mut self.host,
            Placement::Disk => &mut self.disk,
        };
        *sum = sum.saturating_add((elements as u64).saturating_mul(size as u64));
    }
}

/// One rank's model state at its largest. Activations come on top.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct StateBytes {
    /// Weights in the compute type, or quantized, with room to convert a layer's. Where the device does not keep them whole, it has the root unit and the window.
    pub weights: Bytes,
    /// Gradients as a backward ends: what is kept, and the units whose backward or reduction is under way.
    /// The optimizer's sums and temporaries count in place of the latter if they are more.
    pub gradients: Bytes,
    /// Master weights, unless the weights are their own, and the optimizer's slots.
    pub optimizer: Bytes,
    /// The device's part of `gradients` that exists already as a backward begins, when activations are at their most.
    #[serde(skip)]
    pub early_gradients: u64,
}

impl Blueprint {
    /// Whether a GPU takes part in the offloaded update of one of so many `shards`. That needs a second chunk.
    #[doc(hidden)]
    pub fn shares_update(&self, config: &ZeroConfig, shards: usize) -> bool {
        config.shares_update()
            && self.flats.iter().any(|flat| flat.first_layout(config, shards).shard_len > chunk_len(config))
    }

    /// What the state takes on each of `ranks` ranks under `config`, with this many backwards a step. `config` may
    /// differ from the one that the blueprint was made with in all but what is frozen and the optimizer.
    pub fn state_bytes(&self, config: &ZeroConfig, ranks: usize, micro_batches: usize) -> StateBytes {
        let single = DType::F32.size_in_bytes();
        let kept_dtype = config.gradient_dtype(ranks, micro_batches == 1);
        let (gradient, written) = (kept_dtype.size_in_bytes(), config.written_dtype(kept_dtype).size_in_bytes());
        let ranks = config.shard_ranks(ranks);
        let mut bytes = StateBytes::default();
        // Each unit's whole weights and whole gradients, where they are on the device only for a while.
        let mut passing = vec![(0, 0); self.unit_names.len()];
        let (mut root_gradients, mut update_bytes, mut host_update_bytes) = (0, 0, 0);
        let mut leaving = 0;
        for (flat, places) in self.flats.iter().zip(self.places(config)) {
            let (layout, dtype) = (flat.first_layout(config, ranks), flat.dtype(config));
            let shards = |from: Stage| flat.stage(config) >= from && layout.partition.count > 1;
            let (gradient, written) = if flat.has_own_type(config) { (single, single) } else { (gradient, written) };
            // An offloaded gradient leaves in a buffer of its own if it has been scattered, or rounded to be added.
            let leaving_size = match config.reduce_dtype {
                _ if shards(Stage::Gradients) => single,
                addend if addend != DType::F32 && micro_batches > 1 => addend.size_in_bytes(),
                _ => 0,
            };
            let (shard, whole) = (layout.shard_len, layout.len());
            let is_kept_whole = places.weights == Placement::Device && !shards(Stage::Weights);
            bytes.weights.add(places.weights, flat.bytes(if is_kept_whole { whole } else { shard }, config), 1);
            passing[flat.unit].0 += if is_kept_whole { 0 } else { flat.bytes(whole, config) };
            if !flat.trainable {
                continue;
            }
            let is_offloaded = places.optimizer != Placement::Device;
            let is_kept_whole = !is_offloaded && !shards(Stage::Gradients);
            let size = if places.optimizer == Placement::Disk { single } else { gradient };
            bytes.gradients.add(places.optimizer, if is_kept_whole { whole } else { shard }, size);
            leaving = leaving.max(if is_offloaded && flat.unit != ROOT { shard * leaving_size } else { 0 });
            let is_written_in_place = is_kept_whole && written == gradient;
            passing[flat.unit].1 += if is_written_in_place { 0 } else { whole * written };
            // What is sent in bf16, and what arrives.
            passing[flat.unit].1 +=
                if config.reduce_dtype != DType::F32 && shards(Stage::Optimizer) { 2 * whole } else { 0 };
            root_gradients += if flat.unit == ROOT && is_written_in_place { whole * gradient } else { 0 };

            // In f32 the master is the weights' shard if both are in one place, and also serves a device that keeps it.
            let has_master = dtype != DType::F32 || places.optimizer != places.weights;
            bytes.optimizer.add(places.optimizer, shard, single * usize::from(has_master));
            bytes.optimizer.add(places.optimizer, flat.state.common.iter().map(|slot| slot.bytes(shard)).sum(), 1);
            let extras = flat.state.extras(&layout);
            bytes.optimizer.add(if is_offloaded { Placement::Host } else { Placement::Device }, extras.own_bytes, 1);
            bytes.optimizer.add(Placement::Device, extras.whole_bytes, 1);
            update_bytes = update_bytes.max(extras.passing_bytes as u64);
            host_update_bytes = host_update_bytes.max(if is_offloaded { extras.passing_bytes } else { 0 });
            if is_offloaded && places.weights == Placement::Device && !places.master_is_weights(dtype) {
                bytes.weights.add(places.optimizer, flat.bytes(shard, config), 1);
            }
        }
        let root_and_largest = |sizes: &[usize], count: usize| {
            let mut blocks = sizes[ROOT + 1..].to_vec();
            blocks.sort_by(|a, b| b.cmp(a));
            sizes[ROOT] + blocks.into_iter().take(count).sum::<usize>()
        };
        let (weights, gradients): (Vec<_>, Vec<_>) = passing.into_iter().unzip();
        bytes.weights.add(Placement::Device, root_and_largest(&weights, config.prefetch.saturating_add(1)), 1);
        let widened =
            self.flats.iter().map(|flat| flat.widened / if flat.is_shared_out() { config.expert_parallel } else { 1 });
        bytes.weights.add(Placement::Device, widened.max().unwrap_or(0), config.dtype.size_in_bytes());
        let kept = if micro_batches > 1 { bytes.gradients.device } else { root_gradients as u64 };
        // One unit is being written while the one before it is reduced or offloaded, unless rounding was all it needed.
        let is_only_rounded = written != gradient && config.offload_optimizer == Placement::Device;
        let under_way = (root_and_largest(&gradients, if is_only_rounded { 1 } else { 2 }) + 2 * leaving) as u64;
        // The first unit, often a large embedding, gets its gradient last.
        let mut early = gradients.clone();
        early.iter_mut().skip(ROOT + 1).take(usize::from(gradients.len() > 3)).for_each(|first| *first = 0);
        bytes.early_gradients =
            kept + (root_and_largest(&early, if is_only_rounded { 1 } else { 2 }) + 2 * leaving) as u64;
        if self.shares_update(config, ranks) {
            // Two lanes, each with AdamW's four arrays and the weights.
            bytes.optimizer.add(Placement::Device, chunk_len(config), LANES / 2 * (4 * single + 2));
        }
        bytes.gradients.device += under_way.max(update_bytes);
        bytes.gradients.add(Placement::Host, host_update_bytes, 1);
        if [config.offload_optimizer, config.offload_weights].contains(&Placement::Disk) {
            // Each of the storer's lanes has AdamW's five arrays and an aligned buffer, and each of the fetcher's has one and one.
            let largest = self.flats.iter().map(|flat| flat.first_layout(config, ranks).shard_len).max();
            bytes.optimizer.add(Placement::Host, largest.unwrap_or(0).min(LANES * chunk_len(config)), 8 * single);
        }
        bytes
    }
}
