//! Finds the fastest settings that fit.

use candle_zero::{Placement, Stage, ZeroConfig};

use super::{MARGIN, Planner, Settings, links};
use crate::Limits;

/// The steps in which the offloaded share is tried.
const SHARES: u32 = 20;
/// The steps in which the number of recomputed layers is tried.
const LAYER_SHARES: usize = 4;

impl Planner {
    /// Among all that keep the global batch.
    pub(super) fn fastest(&self, given: &Settings, limits: &Limits) -> Option<Settings> {
        let away = [(Placement::Host, self.on_gpu), (Placement::Disk, given.zero.disk_folder.is_some())];
        let away: Vec<Placement> = away.into_iter().filter_map(|(place, usable)| usable.then_some(place)).collect();
        let mut placements = vec![(Placement::Device, Placement::Device)];
        for &optimizer in &away {
            placements.extend([Placement::Device].iter().chain(&away).map(|&weights| (optimizer, weights)));
        }
        let stages = if self.ranks == 1 { &[Stage::Weights][..] } else { &Stage::ALL };
        let mut best: Option<(f64, Settings)> = None;
        for mut settings in self.micro_batches(given, &away) {
            for (&stage, &(optimizer, weights)) in stages.iter().flat_map(|s| placements.iter().map(move |p| (s, p))) {
                let zero = &mut settings.zero;
                (zero.stage, zero.offload_optimizer, zero.offload_weights) = (stage, optimizer, weights);
                // With nothing offloaded the time is a lower bound, which spares most candidates their estimates.
                zero.offload_share = 0.0;
                let beats = |settings: &Settings| best.as_ref().is_none_or(|(best, _)| self.seconds(settings) < *best);
                if (stage == Stage::Weights || weights == Placement::Device)
                    && beats(&settings)
                    && self.fit_share(&mut settings, limits)
                    && beats(&settings)
                {
                    best = Some((self.seconds(&settings), settings.clone()));
                }
            }
        }
        best.map(|(_, settings)| settings)
    }

    /// Each split of the global batch, with each way to hold its activations that the model has.
    fn micro_batches(&self, given: &Settings, away: &[Placement]) -> Vec<Settings> {
        if !self.trials.is_empty() {
            let mut both = vec![given.clone(); 2];
            for (own, recompute) in both.iter_mut().zip([false, true]) {
                let zero = &mut own.zero;
                (zero.recompute, zero.recompute_layers, zero.offload_activations) =
                    (recompute, None, Placement::Device);
            }
            return both;
        }
        let readers = |sharers: usize| self.ranks / sharers;
        let all_rows = given.global_batch(self.ranks);
        let ways = self.ways_to_save(given, away);
        let mut all = Vec::new();
        for sharers in divisors(self.ranks).filter(|&sharers| all_rows.is_multiple_of(readers(sharers))) {
            let rows = all_rows / readers(sharers);
            for (batch_size, way) in divisors(rows).flat_map(|size| ways.iter().map(move |way| (size, way))) {
                let mut zero = way.clone();
                zero.sequence_parallel = sharers;
                all.push(Settings { zero, batch_size, accumulation: rows / batch_size });
            }
        }
        all.retain(|settings| {
            let cuts = settings.zero.sequence_parallel > 1 || settings.zero.tile_tokens.is_some();
            let can_share =
                self.objective.is_none() && self.model.as_ref().is_some_and(|model| model.spec().shares_tokens());
            (!cuts || self.activations(settings, self.rows.mean).is_some())
                && (can_share || settings.zero.sequence_parallel == 1)
        });
        all
    }

    /// The combinations of recompute, activation offload and tiles, the plainest first: that one wins a tie.
    fn ways_to_save(&self, given: &Settings, away: &[Placement]) -> Vec<ZeroConfig> {
        let layers = self.activations(given, self.rows.mean).map_or(0, |activations| activations.layers);
        let some = (1..LAYER_SHARES).map(|share| layers * share / LAYER_SHARES).filter(|&count| count > 0);
        let mut recomputes = vec![(false, None, false, Placement::Device)];
        for keep_attention in [false, true].into_iter().filter(|&keep| !keep || layers > 0) {
            recomputes.push((true, None, keep_attention, Placement::Device));
            recomputes.extend(some.clone().map(|count| (true, Some(count), keep_attention, Placement::Device)));
            recomputes.extend(away.iter().map(|&place| (true, None, keep_attention, place)));
        }
        // The smallest tiles whose matrix products run at nearly full speed.
        let tiles = [None, Some(if self.on_gpu { 8192 } else { 256 })];
        let mut ways = Vec::new();
        for (tile_tokens, recompute) in tiles.into_iter().flat_map(|tile| recomputes.iter().map(move |r| (tile, *r))) {
            let mut zero = given.zero.clone();
            (zero.recompute, zero.recompute_layers, zero.keep_attention, zero.offload_activations) = recompute;
            zero.tile_tokens = tile_tokens;
            ways.push(zero);
        }
        ways
    }

    /// Sets the smallest offloaded share that fits the device, and says whether the settings then fit all limits.
    fn fit_share(&self, settings: &mut Settings, limits: &Limits) -> bool {
        let first = if settings.zero.offload_optimizer == Placement::Device { SHARES } else { 1 };
        let shares: Vec<f64> = (first..=SHARES).map(|share| f64::from(share) / f64::from(SHARES)).collect();
        let mut fits = |share: f64, limits: &Limits| {
            settings.zero.offload_share = share;
            limits.excess(&self.estimate(settings), 1.0 + MARGIN).is_none()
        };
        let device = Limits { peak: limits.peak, gpu: limits.gpu, ..Limits::default() };
        fits(1.0, &device) && {
            let smallest = shares[..shares.len() - 1].partition_point(|&share| !fits(share, &device));
            fits(shares[smallest], limits)
        }
    }

    /// A step's time, roughly, from the rates of an H100's host or of a few cores. Only the order of the results counts.
    fn seconds(&self, settings: &Settings) -> f64 {
        /// The all-to-alls add this, over the link's rate, to a layer: a tenth at 100 GB/s.
        const SHARING: f64 = 10e9;
        /// What tiles add, whose gradients are summed in f32.
        const TILING: f64 = 1.05;
        let Settings { zero, batch_size, accumulation } = settings;
        // Operations a second, the tokens at which a micro-batch reaches half of that, and bytes a second.
        let (rate, half_speed_tokens, memory) = if self.on_gpu { (600e12, 512.0, 3e12) } else { (100e9, 32.0, 20e9) };
        let (all, trained) = (self.blueprint().parameters() as f64, self.blueprint().trainable_parameters() as f64);
        let (passes, ranks, bytes) =
            (*accumulation as f64, self.ranks as f64, self.blueprint().weight_bytes(zero) as f64);
        let routing = self.model.as_ref().and_then(|model| model.spec().routing());
        let idle = routing.map_or(0.0, |routing| 1.0 - routing.chosen as f64 / routing.experts as f64);
        let active = 1.0 - idle * self.blueprint().routed_parameters() as f64 / all;
        let tokens = *batch_size as f64 * (self.rows.mean.0 + self.rows.mean.1) as f64 / zero.sequence_parallel as f64;
        let activations = self.activations(settings, self.rows.mean);
        // A stock model's second run is its whole forward.
        let redone =
            activations.map_or(f64::from(zero.recompute) * 2.0 * all * tokens, |known| known.redone_operations);
        let (links, per_host) = (self.links, self.ranks_per_host());
        let sharing =
            if zero.sequence_parallel > 1 { SHARING / links.all_to_all(zero.sequence_parallel, per_host) } else { 0.0 };
        let overhead = (1.0 + sharing) * zero.tile_tokens.map_or(1.0, |_| TILING);
        let compute = overhead * ((4.0 * all + 2.0 * trained) * (active * tokens + half_speed_tokens) + redone) / rate
            + 8.0 * trained / memory;
        let sent = match zero.stage {
            Stage::Replicated | Stage::Optimizer if zero.offload_optimizer == Placement::Device => {
                4.0 * trained + bytes
            }
            Stage::Weights => passes * (4.0 * trained + 2.0 * bytes),
            _ => passes * 4.0 * trained + bytes,
        };
        let shards = links::shard_ranks(zero, self.ranks);
        let others = |ranks: usize| (ranks - 1) as f64 / ranks as f64;
        let reductions = if zero.offload_optimizer == Placement::Device { 1.0 } else { passes };
        let between_replicas = reductions * 8.0 * trained / shards as f64 * others(self.ranks / shards);
        let collectives = sent * others(shards) / links.ring(shards, per_host)
            + between_replicas / links.across_groups(shards, self.ranks, per_host);
        // Bytes a second to the device, and of the update's reads and writes.
        let speeds = |place| match place {
            Placement::Device => (f64::INFINITY, f64::INFINITY),
            Placement::Host => (27e9, 110e9),
            _ => (2e9, 2e9),
        };
        let (optimizer, weights, share) =
            (speeds(zero.offload_optimizer), speeds(zero.offload_weights), zero.offload_share);
        let gradient_size = zero.gradient_dtype(self.ranks, *accumulation == 1).size_in_bytes() as f64;
        let copies = share * (gradient_size * trained / optimizer.0 + 2.0 * bytes / weights.0) / ranks
            + 2.0 * activations.map_or(0.0, |known| known.offloaded as f64) / speeds(zero.offload_activations).0;
        let copies_of_state = if zero.stage == Stage::Replicated { ranks } else { 1.0 };
        // Most of what overlaps is hidden; the rest makes less traffic win among equals.
        let overlapped = compute.max(copies) + 0.1 * copies;
        passes * overlapped
            + (0.3 * collectives).max(collectives - passes * overlapped)
            + 28.0 * trained * copies_of_state * (share / optimizer.1 + 1.0 / (memory * ranks))
    }
}

fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number.min(1 << 16)).filter(move |divisor| number.is_multiple_of(*divisor))
}
