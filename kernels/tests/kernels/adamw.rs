use candle_core::{Device, Result, Tensor};
use candle_zero_kernels::{AdamWStep, adamw, adamw_preview};

use crate::memory::{FLAT_CASES, storages};
use crate::support::*;

const STEP: AdamWStep =
    AdamWStep { learning_rate: 0.1, beta1: 0.9, beta2: 0.95, eps: 1e-2, weight_decay: 0.2, step: 1, grad_scale: 0.25 };

/// Loshchilov and Hutter's algorithm, with the decay scaled by the learning rate as PyTorch has it.
fn by_the_formula([weight, m, v]: [f64; 3], grad: f64, s: &AdamWStep) -> [f64; 3] {
    let g = grad * s.grad_scale;
    let m = s.beta1 * m + (1.0 - s.beta1) * g;
    let v = s.beta2 * v + (1.0 - s.beta2) * g * g;
    let m_hat = m / (1.0 - s.beta1.powi(s.step as i32));
    let v_hat = v / (1.0 - s.beta2.powi(s.step as i32));
    [weight - s.learning_rate * (m_hat / (v_hat.sqrt() + s.eps) + s.weight_decay * weight), m, v]
}

fn initial_state(backend: &Backend, count: usize, offset: usize) -> Result<[Tensor; 3]> {
    let zeros = Tensor::new(vec![0f32; count], &Device::Cpu)?;
    Ok([
        backend.place_at(&random(count, 9)?, offset)?,
        backend.place_at(&zeros, offset)?,
        backend.place_at(&zeros, offset)?,
    ])
}

#[test]
fn follows_the_formula_in_f64() -> Result<()> {
    for [bf16, f16, f32] in storages()? {
        let copies = [None, Some(&bf16), Some(&f16), Some(&f32)];
        for (grads, copy) in [&bf16, &f16, &f32].into_iter().flat_map(|grads| copies.map(|copy| (grads, copy))) {
            for (count, offset) in FLAT_CASES {
                let what = format!("{count} with gradients {grads:?} and weights {copy:?}");
                let state = initial_state(&f32, count, offset)?;
                let out = copy.map(|copy| Output::new(copy, count, offset, false)).transpose()?;
                let mut exact: Vec<_> =
                    values(&state[0])?.into_iter().map(|weight| [weight.into(), 0.0, 0.0]).collect();
                for step in (1..=3).map(|step| AdamWStep { step, ..STEP }) {
                    let grad = grads.place_at(&random(count, step.step)?, offset)?;
                    adamw(&state[0], &state[1], &state[2], &grad, out.as_ref().map(|out| &out.target.tensor), &step)?;
                    for (exact, grad) in exact.iter_mut().zip(values(&grad)?) {
                        *exact = by_the_formula(*exact, grad.into(), &step);
                    }
                }
                for (part, got) in state.iter().enumerate() {
                    assert_close(
                        &what,
                        got,
                        &Tensor::from_iter(exact.iter().map(|exact| exact[part]), &Device::Cpu)?,
                        1e-6,
                    )?;
                }
                if let (Some(out), Some(copy)) = (out, copy) {
                    out.assert_got(&what, &on_host(&copy.place(&on_host(&state[0])?)?)?, 0.0)?;
                }
            }
        }
    }
    Ok(())
}

#[test]
fn shards_get_the_same_bits_as_the_whole() -> Result<()> {
    for [.., f32] in storages()? {
        let run = |bounds: &[usize]| {
            let (state, grad) = (initial_state(&f32, 1000, 0)?, f32.random(1000, 1)?);
            for step in (1..=2).map(|step| AdamWStep { step, ..STEP }) {
                for shard in bounds.windows(2) {
                    let part = |tensor: &Tensor| tensor.narrow(0, shard[0], shard[1] - shard[0]);
                    adamw(&part(&state[0])?, &part(&state[1])?, &part(&state[2])?, &part(&grad)?, None, &step)?;
                }
            }
            values(&state[0])
        };
        assert_eq!(run(&[0, 1000])?, run(&[0, 3, 334, 667, 1000])?);
    }
    Ok(())
}

#[test]
fn a_preview_has_the_bits_of_the_update_and_leaves_the_state() -> Result<()> {
    for [bf16, f16, f32] in storages()?.into_iter().filter(|[.., f32]| f32.device.is_cpu()) {
        for (grads, copy) in [(&bf16, &bf16), (&f32, &bf16), (&f32, &f16), (&f16, &f32)] {
            for (count, offset) in FLAT_CASES {
                let [master, first, second] = &initial_state(&f32, count, offset)?;
                for step in (1..=2).map(|step| AdamWStep { step, ..STEP }) {
                    let grad = grads.place_at(&random(count, step.step)?, offset)?;
                    let (early, late) = (Output::new(copy, count, offset, false)?, copy.random(count, 3)?);
                    adamw_preview([master, first, second], &grad, &early.target.tensor, &step)?;
                    adamw(master, first, second, &grad, Some(&late), &step)?;
                    early.assert_got(&format!("{count} in {copy:?}"), &on_host(&late)?, 0.0)?;
                }
            }
        }
    }
    Ok(())
}

#[test]
fn refuses_step_zero_and_shared_storage() -> Result<()> {
    for [.., f32] in storages()? {
        let ([master, first, second], grad) = (initial_state(&f32, 8, 0)?, f32.random(8, 1)?);
        assert_refused(adamw(&master, &first, &second, &grad, None, &AdamWStep { step: 0, ..STEP }), "count from 1");
        assert_refused(adamw(&master, &first, &second, &grad, Some(&master), &STEP), "share its storage");
    }
    Ok(())
}
