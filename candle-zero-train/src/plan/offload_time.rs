//! What offload adds to a step, from the rates of an H100's link and host, and of a disk.

use candle_zero::{Placement, ZeroConfig};
use candle_zero_layers::{Activations, EncoderPart};

use super::time::{UPDATE_BYTES, encoder_share};
use super::{Planner, Settings};

/// What counts of copies and updates that run beside the kernels. It also makes less of them win among equals.
const OVERLAP: f64 = 0.05;
/// What deferring all of an offloaded update adds to the rate at which its weights are ready, through the GPU's lanes
/// and through the host's. The first chunks to be deferred add the most.
const DEFERRAL_ON_GPU: f64 = 0.4;
const DEFERRAL_ON_HOST: f64 = 0.35;
/// The share of a forward that can run beside the update. The last layer and the head follow it.
const BESIDE_UPDATE: f64 = 0.87;

/// Bytes a second to or from the device, while the other direction is busy too.
fn link_rate(place: Placement) -> f64 {
    match place {
        Placement::Device => f64::INFINITY,
        Placement::Host => 27e9,
        _ => 2e9,
    }
}

/// Bytes a second of the update's reads and writes.
fn update_rate(place: Placement) -> f64 {
    if place == Placement::Host { 120e9 } else { link_rate(place) }
}

/// The offloaded layers of an encoder or a decoder, in shares of the whole model's.
#[derive(Clone, Copy)]
struct Offloaded {
    bytes: f64,
    work: f64,
}

impl Offloaded {
    /// The encoder's and the decoder's, when `share` of the model is offloaded.
    fn of_stacks(zero: &ZeroConfig, share: f64, units: &[(usize, usize)], encoder: &EncoderPart) -> [Self; 2] {
        let (bytes, work) = (encoder_share(units, encoder), encoder.work);
        let of_encoder = if zero.offload_first_layers { share.min(bytes) } else { (share + bytes - 1.0).max(0.0) };
        [(of_encoder, bytes, work), (share - of_encoder, 1.0 - bytes, 1.0 - work)]
            .map(|(own, bytes, work)| Self { bytes: own, work: if bytes > 0.0 { work * own / bytes } else { 0.0 } })
    }
}

impl Planner {
    /// The share of the parameters whose optimizer is not on the device.
    pub(super) fn host_share(&self, zero: &ZeroConfig) -> f64 {
        self.blueprint.offloaded_share(zero) * f64::from(zero.offload_optimizer != Placement::Device)
    }

    /// The seconds of a step's forwards and backwards, with their waits for the host.
    pub(super) fn with_offload(&self, settings: &Settings, known: &Activations, [forward, backward]: [f64; 2]) -> f64 {
        let Settings { zero, accumulation, .. } = settings;
        let (trips, shards) = (settings.trips(), self.shards(zero) as f64);
        let trained = self.blueprint.trainable_parameters() as f64 / shards;
        let (units, share) = (self.blueprint.unit_sizes(zero), self.blueprint.offloaded_share(zero));
        let bytes = units.iter().map(|unit| unit.0).sum::<usize>() as f64 / shards;
        let gradient_size = zero.gradient_dtype(self.ranks, *accumulation == 1).size_in_bytes() as f64;
        let (activations, stacks) = (known.offloaded as f64, Offloaded::of_stacks(zero, share, &units, &known.encoder));

        // As if all layers were offloaded. Weights that stay on the device still come from the update.
        let gradients = trips * gradient_size * trained / link_rate(zero.offload_optimizer);
        let weights = trips * bytes / link_rate(zero.offload_weights);
        let uploads = (2.0 * weights).max(2.0 * trained / link_rate(zero.offload_optimizer));
        let copies = share * (gradients + uploads)
            + 2.0 * *accumulation as f64 * activations / link_rate(zero.offload_activations);
        // A decoder with short targets has too little work to hide its copies.
        let stalls = stacks.map(|own| (own.bytes * gradients.max(weights) - own.work * backward).max(0.0));

        let backwards = [known.encoder.work, 1.0 - known.encoder.work].map(|work| work * backward / trips);
        let update = self.host_update(zero, trained, stacks, backwards);
        let first_layers: f64 = stacks.iter().map(|own| own.work).sum();
        let beside = if zero.offload_first_layers { first_layers.min(BESIDE_UPDATE) } else { BESIDE_UPDATE };
        (forward + backward + stalls.iter().sum::<f64>()).max(copies)
            + (update - beside * forward / trips).max(0.0)
            + OVERLAP * (copies + update)
    }

    /// The seconds until the host has all new weights. It defers what it can finish beside the stacks' first `backwards`.
    fn host_update(&self, zero: &ZeroConfig, trained: f64, stacks: [Offloaded; 2], backwards: [f64; 2]) -> f64 {
        let all_layers = UPDATE_BYTES * trained * self.ranks_per_host() as f64 / update_rate(zero.offload_optimizer);
        let whole = all_layers * self.host_share(zero);
        if !zero.defers_update() || whole == 0.0 {
            return whole;
        }
        // A decoder's layers have only its own part of the backward to catch up in.
        let [of_encoder, of_decoder] = stacks.map(|own| own.bytes * all_layers);
        let deferred = (of_decoder.min(backwards[1]) + of_encoder).min(backwards.iter().sum());
        let gain = f64::from(self.blueprint.shares_update(zero, self.shards(zero))) * DEFERRAL_ON_GPU
            + f64::from(zero.previews_update()) * DEFERRAL_ON_HOST;
        whole / (1.0 + gain * (deferred / whole).sqrt())
    }
}
