//! Dropout whose masks depend on a token's sample, its position and the site in the model, and so not on the layout.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use candle_core::{Device, Result, Tensor};
use candle_zero_kernels::{self as kernels, Dropout};

/// Each layer has the numbers of two sites for each of its three sublayers. The first two are the stack's own.
const SITES_A_LAYER: u32 = 8;

/// Which of two dropouts is meant.
#[derive(Clone, Copy, Debug)]
pub enum Site {
    /// The one inside a branch. Outside a stack's layers, the one before them.
    First,
    /// The one on a branch's output. Outside a stack's layers, the one after them.
    Last,
}

/// A key for each token. The default has none, which turns dropout off.
#[derive(Clone, Debug, Default)]
pub struct DropoutKeys {
    all: Option<Arc<AllKeys>>,
    /// Those of the activations' rows.
    held: Range<usize>,
    first_site: u32,
}

#[derive(Debug)]
struct AllKeys {
    values: Vec<u32>,
    device: Device,
    /// Most models have no dropout, and never need them there.
    on_device: OnceLock<Tensor>,
}

impl DropoutKeys {
    pub(super) fn new(values: Vec<u32>, held: Range<usize>, device: &Device) -> Self {
        let all = AllKeys { values, device: device.clone(), on_device: OnceLock::new() };
        Self { all: Some(Arc::new(all)), held, first_site: 0 }
    }

    /// For rows that attention does not read, each given as its sample and its position there.
    pub fn of_places(
        sample_keys: Option<&[u64]>,
        places: impl IntoIterator<Item = (usize, usize)>,
        device: &Device,
    ) -> Self {
        let Some(sample_keys) = sample_keys else { return Self::default() };
        let key = |(sample, position): (usize, usize)| kernels::mix(!sample_keys[sample], position as u64) as u32;
        let values: Vec<u32> = places.into_iter().map(key).collect();
        let held = 0..values.len();
        Self::new(values, held, device)
    }

    /// Those of a u32 tensor.
    pub fn of_tensor(keys: Tensor) -> Self {
        let (held, device) = (0..keys.elem_count(), keys.device().clone());
        Self {
            all: Some(Arc::new(AllKeys { values: Vec::new(), device, on_device: keys.into() })),
            held,
            first_site: 0,
        }
    }

    pub(crate) fn of_sublayer(&self, layer: usize, sublayer: usize) -> Self {
        Self { first_site: layer as u32 * SITES_A_LAYER + 2 * (sublayer as u32 + 1), ..self.clone() }
    }

    /// For a tile of the activations.
    pub(crate) fn of_rows(&self, rows: &Range<usize>) -> Self {
        Self { held: self.held.start + rows.start..self.held.start + rows.end, ..self.clone() }
    }

    /// The mask for the activations' rows, unless dropout is off or `rate` is 0.
    pub fn at(&self, site: Site, rate: f32) -> Result<Option<Dropout>> {
        self.numbered(self.first_site + site as u32, rate)
    }

    /// The same for a site that has a number of its own.
    pub(crate) fn numbered(&self, place: u32, rate: f32) -> Result<Option<Dropout>> {
        let held = |all: Dropout| {
            let token_keys = all.token_keys.narrow(0, self.held.start, self.held.len())?;
            Ok(Dropout { token_keys, place, ..all })
        };
        self.of_whole_batch(rate)?.map(held).transpose()
    }

    /// For attention's probabilities, which are of the whole batch, whichever rank holds it.
    pub(crate) fn of_whole_batch(&self, rate: f32) -> Result<Option<Dropout>> {
        let all = self.all.as_deref().filter(|_| rate > 0.0).map(AllKeys::tensor).transpose()?;
        Ok(all.map(|token_keys| Dropout { rate, token_keys, place: self.first_site }))
    }

    /// Those of the activations' rows, unless dropout is off.
    pub(super) fn of_held_rows(&self) -> Result<Option<Tensor>> {
        self.all.as_deref().map(|all| all.tensor()?.narrow(0, self.held.start, self.held.len())).transpose()
    }
}

impl AllKeys {
    fn tensor(&self) -> Result<Tensor> {
        let keys = self.on_device.get().cloned().map_or_else(|| Tensor::new(&self.values[..], &self.device), Ok)?;
        Ok(self.on_device.get_or_init(|| keys).clone())
    }
}

/// Dropout of a value, or of its gradient.
pub(crate) fn dropped(x: Tensor, dropout: &Option<Dropout>) -> Result<Tensor> {
    dropout.as_ref().map_or(Ok(x.clone()), |dropout| kernels::dropout(&x, dropout, None))
}
