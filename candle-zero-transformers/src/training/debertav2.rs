//! DeBERTa's convolution, which upstream loads but cannot run.

use candle::{bail, Result, Tensor};

use crate::models::debertav2::ConvLayer;

/// Adds a convolution over the `embeddings` to the first layer's output. `mask` is 0 for padding.
pub(crate) fn convolve(layer: &ConvLayer, embeddings: &Tensor, output: &Tensor, mask: &Tensor) -> Result<Tensor> {
    let (rows, tokens, _) = output.dims3()?;
    let mask = mask.to_dtype(output.dtype())?.reshape((rows, tokens, 1))?;
    let mixed = embeddings.t()?.contiguous()?.apply(&layer._conv)?.t()?.broadcast_mul(&mask)?;
    let mixed = match layer._conv_act.as_str() {
        "tanh" => mixed.tanh()?,
        name => match serde_plain::from_str::<candle_nn::Activation>(name) {
            Ok(activation) => mixed.apply(&activation)?,
            Err(_) => bail!("conv_act is {name}, which is not a known activation"),
        },
    };
    (output + mixed)?.apply(&layer._layer_norm)?.broadcast_mul(&mask)
}
