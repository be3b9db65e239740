//! Finds the fastest settings that fit.

use candle_zero::{Placement, Stage, ZeroConfig};

use super::{Estimate, MARGIN, Planner, Settings};
use crate::Limits;

/// The steps in which the offloaded share is tried.
const SHARES: u32 = 100;
/// The steps in which the number of recomputed layers is first tried.
const LAYER_SHARES: usize = 8;
/// A change to the best settings must bring their time under this share, or it is not worth its memory.
const WORTHWHILE: f64 = 0.998;

/// Each takes a thread, and by then the weights' way is a small part of their time.
const MOST_BY_LAYER: usize = 64;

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
        let has_encoder = self.activations(given, self.rows.mean).is_some_and(|own| own.encoder.layers > 0);
        let mut best: Option<(f64, Settings)> = None;
        let shards = Vec::from_iter(
            stages.iter().flat_map(|&stage| self.shard_groups(given, stage).map(move |size| (stage, size))),
        );
        for mut settings in self.micro_batches(given, &away) {
            for (&(stage, size), &(optimizer, weights)) in
                shards.iter().flat_map(|s| placements.iter().map(move |p| (s, p)))
            {
                let zero = &mut settings.zero;
                (zero.stage, zero.shard_group_size, zero.offload_optimizer, zero.offload_weights) =
                    (stage, size, optimizer, weights);
                zero.prefetch =
                    given.zero.prefetch.max(if weights != Placement::Device && self.ranks > 1 { 2 } else { 0 });
                let most = self.most_by_layer(&settings);
                let has_choice = has_encoder && optimizer != Placement::Device;
                let ends = [false, true].into_iter().take(1 + usize::from(has_choice));
                for (together, is_first) in
                    [most, 1].into_iter().take(most.min(2)).flat_map(|count| ends.clone().map(move |end| (count, end)))
                {
                    settings.zero.offload_first_layers = is_first;
                    // With nothing offloaded the time is a lower bound, which spares most candidates their estimates.
                    (settings.zero.offload_share, settings.zero.accumulate_by_layer) =
                        (0.0, (most > 1).then_some(together));
                    let beats = |own: &Settings| best.as_ref().is_none_or(|(best, _)| self.time(own).step_s < *best);
                    if (stage == Stage::Weights || weights == Placement::Device)
                        && beats(&settings)
                        && self.fit_share(&mut settings, limits)
                        && beats(&settings)
                    {
                        best = Some((self.time(&settings).step_s, settings.clone()));
                    }
                }
            }
        }
        let mut best = best?.1;
        let fits = |own: &Settings| limits.excess(&self.estimate(own), 1.0 + MARGIN).is_none();
        self.widen(&mut best, fits);
        let layers = self.activations(&best, self.rows.mean).map_or(0, |activations| activations.layers);
        if best.zero.recompute && best.zero.offload_activations == Placement::Device && self.trials.is_empty() {
            let fewer = (1..best.zero.recompute_layers.unwrap_or(layers)).rev();
            self.spend(&mut best, fits, fewer, |zero, count| zero.recompute_layers = Some(count));
        }
        let wider = best.zero.prefetch + 1..=4;
        self.spend(&mut best, fits, wider, |zero, units| zero.prefetch = units);
        Some(best)
    }

    /// Spends spare memory on one setting, whose `values` take ever more of it.
    fn spend(
        &self,
        best: &mut Settings,
        fits: impl Fn(&Settings) -> bool,
        values: impl Iterator<Item = usize>,
        set: impl Fn(&mut ZeroConfig, usize),
    ) {
        let (mut own, mut least) = (best.clone(), self.time(best).step_s);
        for value in values {
            set(&mut own.zero, value);
            if !fits(&own) {
                return;
            }
            let seconds = self.time(&own).step_s;
            if seconds < WORTHWHILE * least {
                (*best, least) = (own.clone(), seconds);
            }
        }
    }

    /// The given one, or else all ranks and then whole hosts.
    fn shard_groups(&self, given: &Settings, stage: Stage) -> impl Iterator<Item = Option<usize>> {
        let (zero, per_host) = (&given.zero, self.ranks_per_host());
        let is_free = zero.shard_group_size.is_none() && zero.expert_parallel == 1 && stage > Stage::Replicated;
        let of_hosts = divisors(self.ranks)
            .filter(move |&size| is_free && size.is_multiple_of(per_host) && (2..self.ranks).contains(&size));
        [zero.shard_group_size].into_iter().chain(of_hosts.map(Some))
    }

    /// The micro-batches that it would help to take through each layer together, if their memory is known.
    fn most_by_layer(&self, settings: &Settings) -> usize {
        let helps = settings.zero.moves_state(self.ranks) && self.model.is_some();
        if helps && self.activations(settings, self.rows.mean).is_some() {
            // Ranks that share their tokens make up for it by accumulation, and would lose the memory that they gain.
            (settings.accumulation / settings.zero.sequence_parallel.max(1)).clamp(1, MOST_BY_LAYER)
        } else {
            1
        }
    }

    /// Takes as many micro-batches together as fit.
    fn widen(&self, settings: &mut Settings, fits: impl Fn(&Settings) -> bool) {
        let counts = Vec::from_iter(2..=self.most_by_layer(settings));
        let with = |count| {
            let mut own = settings.clone();
            own.zero.accumulate_by_layer = Some(count);
            own
        };
        let together = with(1 + counts.partition_point(|&count| fits(&with(count)))).together();
        settings.zero.accumulate_by_layer = (!counts.is_empty()).then_some(together);
    }

    /// `given`, with as many micro-batches together as fit, unless it says how many. Without a limit of the user's, they
    /// take at most half of the memory that is spare.
    pub(super) fn by_layer(&self, mut given: Settings, limits: &Limits) -> Settings {
        if given.zero.accumulate_by_layer.is_none() && limits.peak.is_some() {
            let (least, times) = (self.estimate(&given), if given.zero.memory_limit.is_some() { 1 } else { 2 });
            self.widen(&mut given, |own| {
                let own = self.estimate(own);
                let [peak_bytes, host_bytes, pinned_bytes, disk_bytes] = [
                    (least.peak_bytes, own.peak_bytes),
                    (least.host_bytes, own.host_bytes),
                    (least.pinned_bytes, own.pinned_bytes),
                    (least.disk_bytes, own.disk_bytes),
                ]
                .map(|(least, own)| least + times * own.saturating_sub(least));
                limits
                    .excess(&Estimate { peak_bytes, host_bytes, pinned_bytes, disk_bytes, ..own }, 1.0 + MARGIN)
                    .is_none()
            });
        }
        given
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
        let steps = LAYER_SHARES.min(layers);
        let some = (1..steps).map(|share| layers * share / steps);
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
}

fn divisors(number: usize) -> impl Iterator<Item = usize> {
    (1..=number.min(1 << 16)).filter(move |divisor| number.is_multiple_of(*divisor))
}
