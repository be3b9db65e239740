use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels::Nf4;

use crate::support::*;

/// Awkward tensors with bitsandbytes' results, from `tests/fixtures/make_fixtures.py`.
const RECORDED: &[u8] = include_bytes!("../../../tests/fixtures/nf4.safetensors");

fn bytes(tensor: &Tensor) -> Result<Vec<u8>> {
    match tensor.dtype() {
        DType::U8 => tensor.flatten_all()?.to_device(&Device::Cpu)?.to_vec1(),
        _ => Ok(values(tensor)?.into_iter().flat_map(f32::to_le_bytes).collect()),
    }
}

#[test]
fn codes_scales_and_values_are_those_of_bitsandbytes() -> Result<()> {
    let all = candle_core::safetensors::load_buffer(RECORDED, &Device::Cpu)?;
    for (name, double_quant) in ["odd", "groups", "outliers"].into_iter().flat_map(|name| [(name, false), (name, true)])
    {
        let (format, input) = (Nf4 { double_quant }, all[name].to_dtype(DType::F32)?);
        let part = |part: &str| &all[&format!("{name}.{double_quant}.{part}")];
        let names = &["codes", "absmax", "nested_absmax", "offset", "nested_map"][..if double_quant { 5 } else { 2 }];
        let parts = names.iter().map(|name| bytes(part(name))).collect::<Result<Vec<_>>>()?;
        let (len, parts) = (input.elem_count(), Vec::from_iter(parts.iter().map(Vec::as_slice)));
        let theirs = format.join(len, &parts)?;
        let (expected, codes) = (format.values(&theirs, len, 0..len)?, len.div_ceil(2));
        let sampled = values(part("values"))?;
        assert_eq!(format.values(&theirs, len, len - sampled.len()..len)?, sampled, "{name}");
        for backend in backends()? {
            let ours = format.quantize(&input.to_device(&backend.device)?)?;
            // The codes past the end stand for nothing.
            let meant =
                |record: &Tensor| bytes(record).map(|all| [&all[..codes], &all[len.div_ceil(64) * 32..]].concat());
            assert!(meant(&ours)? == meant(&theirs)?, "{name} {format:?} {backend:?}");

            let out = backend.poisoned((3, len))?;
            format.dequantize(&Tensor::cat(&[&ours; 3], 0)?, len, &out)?;
            let rounded = Tensor::new(expected.repeat(3), &Device::Cpu)?.to_dtype(backend.dtype)?;
            assert!(values(&out)? == values(&rounded)?, "{name} {format:?} {backend:?}");
        }
    }
    Ok(())
}

#[test]
fn what_is_no_number_and_parts_of_another_size_are_refused() -> Result<()> {
    let format = Nf4 { double_quant: true };
    for backend in backends()? {
        for wrong in [f32::INFINITY, f32::NAN] {
            assert_refused(format.quantize(&Tensor::new(&[1.0, wrong, 2.0], &backend.device)?), "not finite");
        }
    }
    assert_refused(format.join(64, &[&[0; 32], &[0; 4]]), "need parts");
    Ok(())
}
