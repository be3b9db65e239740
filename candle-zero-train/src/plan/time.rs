//! How long a step takes, from the rates of an H100 and its host, or of a few cores.

use candle_zero::{Group, Placement, Stage, ZeroConfig};
use candle_zero_layers::{Activations, EncoderPart};

use super::{Planner, Settings, links};

/// The all-to-alls add this, over the link's rate, to a layer: a tenth at 100 GB/s.
const SHARING: f64 = 10e9;
/// What tiles add, whose gradients are summed in f32.
const TILING: f64 = 1.05;
/// What FP8 products gain.
const FP8: f64 = 1.4;
/// Of a collective's time, what the kernels beside it lose: it holds some of the multiprocessors.
const CROWDING: f64 = 0.12;
/// What an update reads and writes for a parameter.
pub(super) const UPDATE_BYTES: f64 = 30.0;

struct Rates {
    /// Operations a second in matrix products, and in attention.
    products: f64,
    attention: f64,
    /// The tokens at which a micro-batch reaches half of the first.
    half_speed_tokens: f64,
    /// Bytes a second.
    memory: f64,
}

const GPU: Rates = Rates { products: 700e12, attention: 450e12, half_speed_tokens: 256.0, memory: 2.8e12 };
const CPU: Rates = Rates { products: 100e9, attention: 50e9, half_speed_tokens: 32.0, memory: 20e9 };

/// In seconds.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct StepTime {
    /// One step.
    pub step_s: f64,
    /// The part of it in which the device waits for collectives.
    pub exposed_s: f64,
}

/// Of the bytes of the layers among `units`, those of an encoder that a decoder follows.
pub(super) fn encoder_share(units: &[(usize, usize)], encoder: &EncoderPart) -> f64 {
    let bytes = |count: usize| units[1..].iter().take(count).map(|unit| unit.0 as f64).sum::<f64>();
    bytes(encoder.layers) / bytes(usize::MAX).max(1.0)
}

impl Settings {
    /// How often a step's weights and gradients travel, if they do.
    pub(super) fn trips(&self) -> f64 {
        self.accumulation.div_ceil(self.together()) as f64
    }
}

impl Planner {
    /// For micro-batches of rows of the mean length.
    pub fn time(&self, settings: &Settings) -> StepTime {
        let (zero, rates) = (&settings.zero, if self.on_gpu { GPU } else { CPU });
        let known = self.activations(settings, self.rows.mean);
        let passes = self.compute(settings, known, &rates).map(|one| one * settings.accumulation as f64);
        let known = known.unwrap_or_default();
        let (exposed, hidden) = self.collectives(settings, &known.encoder, passes);
        let resident = 1.0 - self.host_share(zero);
        let update = UPDATE_BYTES * resident * self.blueprint.trainable_parameters() as f64 / self.shards(zero) as f64;
        StepTime {
            step_s: self.with_offload(settings, &known, passes) + update / rates.memory + exposed + CROWDING * hidden,
            exposed_s: exposed,
        }
    }

    /// The ranks that share an update.
    pub(super) fn shards(&self, zero: &ZeroConfig) -> usize {
        if zero.stage == Stage::Replicated { 1 } else { links::shard_ranks(zero, self.ranks) }
    }

    /// One micro-batch's forward and backward.
    fn compute(&self, settings: &Settings, known: Option<Activations>, rates: &Rates) -> [f64; 2] {
        let Settings { zero, batch_size, accumulation } = settings;
        let (all, trained) = (self.blueprint.parameters() as f64, self.blueprint.trainable_parameters() as f64);
        let tokens = *batch_size as f64 * (self.rows.mean.0 + self.rows.mean.1) as f64 / zero.sequence_parallel as f64;
        // A stock model's second run is its whole forward.
        let redone = known.map_or(f64::from(zero.recompute) * 2.0 * all * tokens, |known| known.redone_operations);
        let work = known.map(|known| known.forward).unwrap_or_default();
        let products = if work.products > 0.0 { work.products } else { 2.0 * all * tokens };
        let rate = rates.products * if zero.fp8 && self.on_gpu { FP8 } else { 1.0 };
        let weights_pass = 2.0 * all * rates.half_speed_tokens / rate;
        let elementwise = 1.4 * work.saved_bytes / rates.memory;
        let forward = products / rate + weights_pass + work.attention / rates.attention + elementwise;
        let backward = (1.0 + trained / all) * (products / rate + weights_pass)
            + 2.5 * work.attention / rates.attention
            + 1.3 * elementwise
            + forward * redone / (products + work.attention)
            + f64::from(*accumulation > 1 || self.ranks > 1) * 4.0 * trained / rates.memory;
        let sharing = SHARING / self.links.all_to_all(zero.sequence_parallel, self.ranks_per_host());
        let overhead =
            (1.0 + f64::from(zero.sequence_parallel > 1) * sharing) * zero.tile_tokens.map_or(1.0, |_| TILING);
        [forward, backward].map(|own| overhead * own)
    }

    /// The seconds of those that nothing hides, and of the others, beside a step's forwards and backwards.
    fn collectives(&self, settings: &Settings, encoder: &EncoderPart, [forward, backward]: [f64; 2]) -> (f64, f64) {
        if self.ranks == 1 {
            return (0.0, 0.0);
        }
        let (zero, links, per_host) = (&settings.zero, self.links, self.ranks_per_host());
        let (shards, is_resident) = (links::shard_ranks(zero, self.ranks), zero.offload_optimizer == Placement::Device);
        let trips = settings.trips();
        let others = |ranks: usize| (ranks - 1) as f64 / ranks as f64;
        let (a_byte, units) = (others(shards) / links.ring(shards, per_host), self.blueprint.unit_sizes(zero));
        let latency = Group::REHEARSED_LATENCY.as_secs_f64();
        let gather = |&(bytes, _): &(usize, usize)| {
            f64::from(bytes > 0 && zero.stage > Stage::Replicated) * (bytes as f64 * a_byte + latency)
        };
        let gradient_size =
            if zero.stage == Stage::Replicated { 8.0 } else { zero.reduce_dtype.size_in_bytes() as f64 };
        let to_replicas =
            8.0 / shards as f64 * others(self.ranks / shards) / links.across_groups(shards, self.ranks, per_host);
        let reduction = |&(_, trained): &(usize, usize), to_replicas: f64| {
            trained as f64 * (gradient_size * a_byte + to_replicas) + latency
        };
        let total = |of: &dyn Fn(&(usize, usize)) -> f64| units[1..].iter().map(of).sum::<f64>();
        // Before stage 3 the weights travel once a step, and before stage 2 so do gradients that stay on the device.
        let (gathers, regathers) = if zero.stage == Stage::Weights { (trips, trips) } else { (1.0, 0.0) };
        let reductions = if zero.stage >= Stage::Gradients || !is_resident { trips } else { 1.0 };
        let (weights, replica_trips) = (total(&gather), if is_resident { 1.0 } else { trips });
        let in_forward = gathers * weights;
        let in_backward =
            regathers * weights + reductions * total(&|unit| reduction(unit, to_replicas * replica_trips / reductions));

        // Before stage 3, an update on the device starts its gathers at once, and offloaded first layers queue behind them.
        let is_queued = zero.offload_first_layers && !is_resident && zero.stage != Stage::Weights;
        let queued = f64::from(is_queued) * weights * (1.0 - self.host_share(zero));
        // Nothing runs beside the first gather and the last reduction. The window hides a few layers' worth of the largest.
        let (root, first) = (&units[0], units.get(1).unwrap_or(&(0, 0)));
        let window = forward / trips / units.len() as f64 * zero.prefetch as f64;
        let largest = units[1..].iter().skip(1).map(gather).fold(0.0, f64::max);
        let ends = queued
            + gather(root)
            + gathers * gather(first)
            + reductions * (reduction(root, to_replicas) + reduction(first, to_replicas))
            + regathers * (largest - window).max(0.0);
        // An upload and the gather that follows it overlap only in a window of two.
        let is_serial =
            zero.stage == Stage::Weights && zero.prefetch <= usize::from(zero.offload_weights != Placement::Device);
        // A decoder with short targets has most of the traffic and little of the work, which its encoder's cannot hide.
        let (sent, work) = (encoder_share(&units, encoder), encoder.work);
        let beyond = |traffic: f64, compute: f64| {
            let of_stacks =
                [(sent, work), (1.0 - sent, 1.0 - work)].map(|(sent, work)| traffic * sent - compute * work);
            if is_serial { traffic } else { of_stacks.into_iter().map(|excess| excess.max(0.0)).sum() }
        };
        let exposed =
            ends + beyond(in_forward, forward * gathers / trips) + beyond(in_backward, backward * reductions / trips);
        (exposed, (in_forward + in_backward - exposed).max(0.0))
    }
}
