//! What a run takes of the device's memory, the host's and the disk.

use candle_core::DType;
use candle_zero::{Placement, StateBytes};
use candle_zero_layers::{Activations, Workload};

use super::time::encoder_share;
use super::{Estimate, ObjectiveNeeds, Planner, Settings, links};

/// What a CPU run takes beside its tensors: code that has not run yet, and for each rank its stack and packing buffers.
const CPU_BASE_BYTES: u64 = 3 << 20;
const CPU_RANK_BYTES: u64 = 1 << 20;
/// The most freed memory that glibc was seen to keep for a CPU rank. Larger buffers go back at once.
const CPU_SLACK_BYTES: u64 = 26 << 20;
/// cuBLAS's workspace, and the pool's rounding.
const GPU_BASE_BYTES: u64 = 96 << 20;
/// A process that has loaded CUDA's libraries.
const GPU_HOST_BASE_BYTES: u64 = 600 << 20;

impl Planner {
    /// What `settings` take when a micro-batch has nothing but the longest rows.
    pub fn estimate(&self, settings: &Settings) -> Estimate {
        self.estimate_with(settings, self.rows.longest)
    }

    /// When all of a micro-batch's rows but one have `others` tokens.
    pub(super) fn activations(&self, settings: &Settings, others: (usize, usize)) -> Option<Activations> {
        let Some(model) = &self.model else { return self.activations_by_trials(settings) };
        let (zero, rows) = (&settings.zero, settings.batch_size as u64);
        let tokens = |longest: usize, others: usize| {
            (longest as u64).saturating_add((others as u64).saturating_mul(rows - 1)).min(1 << 32)
        };
        let (input_tokens, target_tokens) =
            (tokens(self.rows.longest.0, others.0), tokens(self.rows.longest.1, others.1));
        let workload = Workload { rows, input_tokens, target_tokens, zero, on_gpu: self.on_gpu };
        let mut all = model.activations(workload)?;
        if let Some(ObjectiveNeeds { frozen, has_teacher, cached_tokens }) = &self.objective {
            all.head += frozen
                .first()
                .filter(|_| *has_teacher)
                .and_then(|own| own.activations(workload))
                .map_or(0, |own| own.head);
            all.cached = model.activations(Workload { input_tokens: *cached_tokens, ..workload })?.cached;
        }
        Some(all)
    }

    pub(super) fn estimate_with(&self, settings: &Settings, others: (usize, usize)) -> Estimate {
        let (Settings { zero, accumulation, .. }, known) = (settings, self.activations(settings, others));
        let (mut activations, others) = (known.unwrap_or_default(), settings.together() as u64 - 1);
        // While it waits for its turn, a micro-batch also holds a layer's output, or its gradient in and out.
        let waiting = (activations.kept + activations.offloaded) / activations.layers.max(1) as u64
            * 2
            * u64::from(zero.recompute);
        activations.kept =
            activations.kept.saturating_add(others.saturating_mul(activations.kept + waiting)).min(1 << 56);
        activations.offloaded = activations.offloaded.saturating_mul(others + 1).min(1 << 56);
        let passes = accumulation.saturating_mul(activations.extra_passes as usize + 1);
        let mut state = self.blueprint().state_bytes(zero, self.ranks, passes);
        for frozen in self.objective.iter().flat_map(|needs| &needs.frozen) {
            let (all, own) = (&mut state.weights, frozen.blueprint.state_bytes(zero, self.ranks, 1).weights);
            (all.device, all.host, all.disk) = (all.device + own.device, all.host + own.host, all.disk + own.disk);
        }

        // Activations are at their most as the backward begins, and gradients as it ends.
        let most = activations.kept + activations.head.max(activations.layer);
        let passing = (state.early_gradients + most).max(state.gradients.device + activations.last_layer);
        let passing = known.map_or(passing, |known| passing.max(self.within_backward(settings, &state, &known)));
        // Sampling has neither, beyond one layer's. A GPU's pool could use about half of its freed cache for training.
        let cached = self.objective.as_ref().map_or(0, |_| activations.cached);
        let passing = (passing + u64::from(self.on_gpu) * cached / 2).max(cached + activations.last_layer);
        let device = state.weights.device + state.optimizer.device + passing;
        let kinds = [state.weights, state.gradients, state.optimizer];
        let (ranks, in_process) = self.limits.ranks_here(self.ranks);
        let offloaded_to = |place| if zero.offload_activations == place { activations.offloaded } else { 0 };
        let host = kinds.iter().map(|kind| kind.host).sum::<u64>() + offloaded_to(Placement::Host);
        let (peak_bytes, host_bytes) = match self.on_gpu {
            true => (device + GPU_BASE_BYTES, ranks * (host + GPU_HOST_BASE_BYTES)),
            false => {
                // These are the buffers of an update on disk, which has ended before the loss is computed.
                let beyond_device = (activations.kept + host).saturating_sub(passing);
                let slack = CPU_SLACK_BYTES.min(device / 20 + most / 6);
                let rank = device + beyond_device + slack + CPU_RANK_BYTES;
                let process = self.process_bytes + CPU_BASE_BYTES + in_process * rank;
                (process, process * (ranks / in_process))
            }
        };
        // In f32 the offloaded masters travel in place of a copy of the weights, and are as large as their gradients.
        let masters_travel = zero.dtype == DType::F32 && zero.offload_weights == Placement::Device;
        let is_shared = self.blueprint.shares_update(zero, self.shards(zero));
        let shared = u64::from(is_shared) * state.optimizer.host / 2;
        let pinned = shared + host - state.optimizer.host + if masters_travel { state.gradients.host } else { 0 };
        Estimate {
            peak_bytes,
            nccl_bytes: if self.on_gpu { links::nccl_bytes(zero, self.ranks) } else { 0 },
            host_bytes,
            pinned_bytes: if self.on_gpu { ranks * pinned } else { 0 },
            disk_bytes: ranks * (kinds.iter().map(|kind| kind.disk).sum::<u64>() + offloaded_to(Placement::Disk)),
            activation_bytes: known.map(|_| most),
            state_bytes: state,
        }
    }

    /// The most that gradients and activations take between a backward's ends. It may lie where an encoder's layers
    /// begin, which free more than a decoder's, or where offloaded ones do, which add no gradients.
    fn within_backward(&self, settings: &Settings, state: &StateBytes, all: &Activations) -> u64 {
        // Places in the model are shares of its bytes, from the first layer.
        let (encoder_end, offloaded) =
            (encoder_share(&self.blueprint.unit_sizes(&settings.zero), &all.encoder), self.host_share(&settings.zero));
        let resident = if settings.zero.offload_first_layers { offloaded..1.0 } else { 0.0..1.0 - offloaded };
        let late_gradients = state.gradients.device.saturating_sub(state.early_gradients);
        let part = |bytes: u64, own: f64, whole: f64| (bytes as f64 * (own / whole).clamp(0.0, 1.0)) as u64;
        let at = |place: f64| {
            let activations = if place <= encoder_end {
                part(all.encoder.kept, place, encoder_end) + all.encoder.layer
            } else {
                all.encoder.kept + part(all.kept - all.encoder.kept, place - encoder_end, 1.0 - encoder_end) + all.layer
            };
            state.early_gradients
                + part(late_gradients, resident.end - place, resident.end - resident.start)
                + activations
        };
        [encoder_end, resident.start]
            .into_iter()
            .filter(|&place| place > 0.0 && place < resident.end)
            .map(at)
            .max()
            .unwrap_or(0)
    }
}
