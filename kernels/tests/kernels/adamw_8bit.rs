use candle_core::{DType, Device, Result, Tensor};
use candle_zero_kernels::{AdamWStep, BLOCK, Quantized, adamw, adamw_8bit};

use crate::memory::{FLAT_CASES, storages};
use crate::support::*;

const STEP: AdamWStep =
    AdamWStep { learning_rate: 1.0, beta1: 0.9, beta2: 0.99, eps: 1e-12, weight_decay: 0.0, step: 1, grad_scale: 0.25 };

/// The weights after a step from zero for each of `grads`, taken in shards that begin at `starts`.
fn moved(device: &Device, grads: &[Tensor], starts: &[usize]) -> Result<Tensor> {
    let count = grads[0].elem_count();
    let zeros = |len, dtype| Tensor::zeros(len, dtype, device);
    let moment = || Result::Ok((zeros(count, DType::U8)?, zeros(count.div_ceil(BLOCK), DType::F32)?));
    let (master, moments) = (zeros(count, DType::F32)?, [moment()?, moment()?]);
    for (step, grad) in (1..).zip(grads) {
        for (&start, end) in starts.iter().zip(starts[1..].iter().copied().chain([count])) {
            let part = |tensor: &Tensor| tensor.narrow(0, start, end - start);
            let blocks = |tensor: &Tensor| tensor.narrow(0, start / BLOCK, (end - start).div_ceil(BLOCK));
            let [first, second] = moments.each_ref().map(|(codes, scales)| Result::Ok((part(codes)?, blocks(scales)?)));
            let parts = [first?, second?];
            let parts = parts.each_ref().map(|(codes, scales)| Quantized { codes, scales });
            adamw_8bit(&part(&master)?, parts, &part(grad)?, &AdamWStep { step, ..STEP })?;
        }
    }
    Ok(master)
}

#[test]
fn starts_as_adamw_and_stays_near_it() -> Result<()> {
    for [bf16, f16, f32] in storages()? {
        for (backend, (count, offset)) in
            [&bf16, &f16, &f32].into_iter().flat_map(|it| FLAT_CASES[1..].iter().map(move |&case| (it, case)))
        {
            let grads =
                (0..4).map(|seed| backend.place_at(&random(count, seed)?, offset)).collect::<Result<Vec<_>>>()?;
            let [exact, first, second] = [(); 3].map(|()| Tensor::zeros(count, DType::F32, &f32.device).unwrap());
            for (step, grad) in (1..).zip(&grads) {
                adamw(&exact, &first, &second, grad, None, &AdamWStep { step, ..STEP })?;
                let tolerance = if step == 1 { 1e-6 } else { 2e-2 };
                assert_close(
                    &format!("{count}, {backend:?}"),
                    &moved(&f32.device, &grads[..step as usize], &[0])?,
                    &exact,
                    tolerance,
                )?;
            }
        }
    }
    Ok(())
}

#[test]
fn shards_of_whole_blocks_get_the_same_bits_as_the_whole() -> Result<()> {
    for [.., f32] in storages()? {
        let grads = [f32.random(1000, 1)?, f32.random(1000, 2)?, f32.random(1000, 3)?];
        assert_eq!(values(&moved(&f32.device, &grads, &[0])?)?, values(&moved(&f32.device, &grads, &[0, 256, 768])?)?);
    }
    Ok(())
}

/// As a rare token's row of an embedding has, in a block with a frequent token's.
#[test]
fn a_gradient_far_below_its_neighbour_does_not_explode() -> Result<()> {
    for [.., f32] in storages()? {
        let grads = [[1f32, 1e-5], [1.0, 0.0]].map(|grad| Tensor::new(&grad, &f32.device).unwrap());
        let rare = values(&moved(&f32.device, &grads, &[0])?)?[1];
        assert!((-2.0..=-1.0).contains(&rare), "{rare}");
    }
    Ok(())
}
