//! The values that a rank's shard starts from.

use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels as kernels;

use crate::config::ZeroConfig;
use crate::layout::Layout;
use crate::parameters::Declared;
use crate::weights::{Wanted, Weights};

/// Fills `shard` with this rank's parts of the tensors: in f32, or with the bytes of quantized ones.
pub(super) fn read_shard(
    source: &Weights,
    params: &[Declared],
    config: &ZeroConfig,
    layout: &Layout,
    shard: &Tensor,
) -> Result<()> {
    layout.pieces(layout.shard()).try_for_each(|piece| {
        let (param, out) = (&params[piece.param], shard.narrow(0, piece.in_range, piece.len)?);
        match (param.format.nf4, param.starts_as_lengths.filter(|_| source.shape(&param.name).is_none())) {
            (Some(format), _) => source.read_records(&wanted(param, config), format, piece.in_tensor, &out),
            (None, Some((matrix, axis))) => {
                let lengths = as_computed(source, &params[matrix], config, out.device())?.sqr()?.sum(axis)?.sqrt()?;
                kernels::copy(&lengths.narrow(0, piece.in_tensor, piece.len)?, &out)
            }
            (None, None) => source.read(&wanted(param, config), piece.in_tensor, &out),
        }
    })
}

fn wanted<'a>(Declared { name, shape, init, .. }: &'a Declared, config: &ZeroConfig) -> Wanted<'a> {
    Wanted { name, shape, init: *init, seed: config.seed }
}

/// The whole `matrix` in f32, rounded as a layer will see it.
fn as_computed(source: &Weights, matrix: &Declared, config: &ZeroConfig, device: &Device) -> Result<Tensor> {
    let values = kernels::empty(matrix.shape.elem_count(), DType::F32, device)?;
    match matrix.format.nf4 {
        Some(format) => {
            let record = kernels::empty(matrix.stored_len(), DType::U8, device)?;
            source.read_records(&wanted(matrix, config), format, 0, &record)?;
            format.dequantize(&record, values.elem_count(), &values)?
        }
        None => source.read(&wanted(matrix, config), 0, &values)?,
    }
    kernels::copy(&kernels::converted(&values, None, config.dtype)?, &values)?;
    values.reshape(&matrix.shape)
}
