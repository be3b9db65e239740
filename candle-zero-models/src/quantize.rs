//! Whether a base is held in NF4, which its adapter remembers.

use std::path::Path;

use candle_core::{Result, bail};
use candle_zero::Nf4;
use serde_json::json;

use crate::ModelFolder;
use crate::config::Keys;
use crate::folder::{ADAPTER_QUANTIZATION, read_object};

/// What a base's frozen matrices are held in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Quantize {
    /// The compute type, unless the checkpoint is in NF4 already.
    None,
    /// bitsandbytes' 4-bit normal floats.
    Nf4,
}

/// By default a base is held as its adapter was trained, or else as it is stored.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct QuantizeOptions {
    /// `None` takes that default.
    pub format: Option<Quantize>,
    /// Keep NF4's scales in f32.
    pub no_double_quant: bool,
}

impl QuantizeOptions {
    /// For [`Weights::quantized`](candle_zero::Weights::quantized), on a base that is not quantized.
    #[doc(hidden)]
    pub fn resolve(self, adapter: Option<&Path>) -> Result<Option<Nf4>> {
        let trained_on = adapter.map(of_adapter).transpose()?.flatten();
        let format = match (self.format, self.no_double_quant) {
            (Some(Quantize::Nf4), plain) => Some(Nf4 { double_quant: !plain }),
            (_, true) => bail!("--no-double-quant needs --quantize nf4"),
            (Some(Quantize::None), _) => None,
            (None, _) => trained_on,
        };
        if trained_on.is_some_and(|own| format != Some(own)) {
            tracing::warn!(
                "the adapter was trained on a base that was quantized otherwise, and will give other results"
            );
        }
        Ok(format)
    }

    /// For a base that bitsandbytes stored.
    pub(crate) fn check_against(self, stored: Nf4) -> Result<()> {
        if self.format == Some(Quantize::None) || (self.no_double_quant && stored.double_quant) {
            bail!(
                "the weights are in NF4 already, and are held as they are stored: leave --quantize and --no-double-quant out"
            );
        }
        Ok(())
    }
}

/// Has it written beside the adapter.
pub(crate) fn remember(format: Nf4, folder: &mut ModelFolder) {
    let keys = json!({ "quantize": Quantize::Nf4, "double_quant": format.double_quant });
    folder.replace(ADAPTER_QUANTIZATION, format!("{keys:#}\n"));
}

fn of_adapter(adapter: &Path) -> Result<Option<Nf4>> {
    let file = adapter.join(ADAPTER_QUANTIZATION);
    let Some(keys) = read_object(&file)? else { return Ok(None) };
    let read = || match Keys(&keys).or("quantize", Quantize::Nf4)? {
        Quantize::Nf4 => Ok(Some(Nf4 { double_quant: Keys(&keys).or("double_quant", true)? })),
        Quantize::None => Result::Ok(None),
    };
    read().map_err(|error| error.with_path(&file))
}
