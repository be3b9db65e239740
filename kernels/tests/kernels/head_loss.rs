use candle_core::{DType, Device, Result, Tensor, Var};
use candle_zero_kernels::{HeadOptions, HeadTarget, head_loss, head_loss_against, mix, twin};

use crate::support::*;

fn options(logit_scale: f32, chunk_tokens: usize) -> HeadOptions {
    HeadOptions {
        logit_scale,
        logit_cap: None,
        label_smoothing: 0.0,
        chunk_tokens,
        input_grad: true,
        weight_grad: true,
    }
}

/// In 16 bits the logits are rounded, then their gradient, and then that of x.
fn tolerance(backend: &Backend) -> f64 {
    if backend.dtype == DType::F32 { 1e-5 } else { 2.5 * backend.tolerance() }
}

/// The first label is the vocabulary's last token.
fn labels(tokens: usize, vocabulary: usize) -> Vec<u32> {
    (0..tokens as u64)
        .map(|token| (vocabulary as u64 - 1 + token * (mix(1, token) >> 32)) % vocabulary as u64)
        .map(|label| label as u32)
        .collect()
}

#[test]
fn any_chunks_match_the_plain_loss() -> Result<()> {
    let cases = [(1, 3, 2, 0, 1.0), (13, 57, 101, 3, 0.37), (70, 64, 1024, 8, 1.0), (6, 16, 128_257, 0, 1.5)];
    let capped = [(cases[1], Some(0.6), 0.0), (cases[2], Some(30.0), 0.0)];
    let smoothed = [(cases[0], None, 0.5), (cases[1], Some(0.6), 0.2), (cases[3], None, 0.1)];
    for backend in backends()? {
        let tolerance = tolerance(&backend);
        for ((tokens, width, vocabulary, offset, scale), logit_cap, label_smoothing) in
            cases.map(|case| (case, None, 0.0)).into_iter().chain(capped).chain(smoothed)
        {
            let options = |chunk_tokens| HeadOptions { logit_cap, label_smoothing, ..options(scale, chunk_tokens) };
            let x = backend.place_at(&random((tokens, width), 1)?, offset)?;
            let weight = backend.place_at(&(random((vocabulary, width), 2)? * 0.5)?, offset)?;
            let labels = labels(tokens, vocabulary);
            // The twin runs in f64, because its plain sums over a large vocabulary are less exact than the op's.
            let exact = |tensor| Var::from_tensor(&on_host(tensor)?.to_dtype(DType::F64)?);
            let inputs = [exact(&x)?, exact(&weight)?];
            let loss = twin::head_loss(&inputs[0], &inputs[1], &labels, &options(1))?;
            let grads = loss.backward()?;
            for chunk_tokens in [1, 4, usize::MAX] {
                let what = format!("{backend:?}, {tokens} x {width} x {vocabulary} in chunks of {chunk_tokens}");
                let got = head_loss(&x, &weight, &labels, &options(chunk_tokens))?;
                assert_close(&what, &got.loss_sum, &loss, tolerance)?;
                for (got, input) in [got.input_grad, got.weight_grad].into_iter().zip(&inputs) {
                    assert_close(&what, &got.unwrap(), grads.get(input).unwrap(), tolerance)?;
                }
            }
        }
    }
    Ok(())
}

#[test]
fn a_bias_acts_as_one_more_column() -> Result<()> {
    for backend in backends()? {
        let tolerance = tolerance(&backend);
        for (tokens, vocabulary) in [(13, 101), (5, 2)] {
            let (x, weight) = (backend.random((tokens, 16), 1)?, backend.random((vocabulary, 16), 2)?);
            let (bias, labels) = (backend.place_at(&random(vocabulary, 3)?, 1)?, labels(tokens, vocabulary));
            let inputs = [tracked(&x)?, tracked(&weight)?, tracked(&bias)?];
            let wide_x = Tensor::cat(&[&*inputs[0], &Tensor::ones((tokens, 1), DType::F32, &Device::Cpu)?], 1)?;
            let wide_weight = Tensor::cat(&[&*inputs[1], &inputs[2].unsqueeze(1)?], 1)?;
            let loss = twin::head_loss(&wide_x, &wide_weight, &labels, &options(0.7, 4))?;
            let (grads, what) = (loss.backward()?, format!("{backend:?}, {tokens} x {vocabulary}"));
            let (got, bias_grad) = head_loss_against(
                &x,
                &weight,
                Some(&bias),
                HeadTarget::Labels { labels: &labels, weights: None },
                &options(0.7, 4),
            )?;
            assert_close(&what, &got.loss_sum, &loss, tolerance)?;
            for (got, input) in [got.input_grad, got.weight_grad, bias_grad].into_iter().zip(&inputs) {
                assert_close(&what, &got.unwrap(), grads.get(input).unwrap(), tolerance)?;
            }
        }
    }
    Ok(())
}

#[test]
fn computes_only_the_gradients_asked_for() -> Result<()> {
    for backend in backends()? {
        let (x, weight, labels) = (backend.random((9, 16), 1)?, backend.random((40, 16), 2)?, labels(9, 40));
        let all = head_loss(&x, &weight, &labels, &options(1.0, 4))?;
        let bits = |grad: Option<&Tensor>| grad.map(values).transpose();
        for (input_grad, weight_grad) in [(false, false), (true, false), (false, true)] {
            let some = head_loss(&x, &weight, &labels, &HeadOptions { input_grad, weight_grad, ..options(1.0, 4) })?;
            assert_eq!(values(&some.loss_sum)?, values(&all.loss_sum)?);
            assert_eq!(bits(some.input_grad.as_ref())?, bits(all.input_grad.as_ref().filter(|_| input_grad))?);
            assert_eq!(bits(some.weight_grad.as_ref())?, bits(all.weight_grad.as_ref().filter(|_| weight_grad))?);
        }
    }
    Ok(())
}

/// With no columns there is no GEMM, so this is also the test to run under a race checker, where cuBLAS takes minutes.
#[test]
fn equal_logits_lose_the_logarithm_of_the_vocabulary() -> Result<()> {
    for backend in backends()? {
        for vocabulary in [2, 101, 1024, 128_257] {
            let (x, weight) = (backend.random((6, 0), 1)?, backend.random((vocabulary, 0), 2)?);
            let got = head_loss(&x, &weight, &labels(6, vocabulary), &options(1.0, 4))?;
            let expected = Tensor::new(6.0 * (vocabulary as f64).ln(), &Device::Cpu)?;
            assert_close(&format!("{backend:?}, {vocabulary}"), &got.loss_sum, &expected, 1e-6)?;
        }
    }
    Ok(())
}

#[test]
fn huge_logits_stay_finite_and_nan_shows() -> Result<()> {
    for backend in backends()? {
        let matrix = |rows: &[[f32; 1]; 2]| backend.place(&Tensor::new(rows, &Device::Cpu)?);
        let x = matrix(&[[1.0], [1.0]])?;
        let got = head_loss(&x, &matrix(&[[4096.0], [-4096.0]])?, &[0, 1], &options(1.0, 2))?;
        assert_eq!(values(&got.loss_sum)?, [8192.0]);
        assert_eq!(values(&got.weight_grad.unwrap())?, [1.0, -1.0]);
        let got = head_loss(&x, &matrix(&[[1.0], [f32::NAN]])?, &[0, 0], &options(1.0, 2))?;
        assert!(values(&got.loss_sum)?[0].is_nan());
    }
    Ok(())
}

/// e⁻¹⁸ is less than half of f16's smallest number.
#[test]
fn an_unlikely_token_gets_its_gradient_in_f16_too() -> Result<()> {
    for backend in backends()? {
        let x = backend.place(&Tensor::new(&[[1f32]], &Device::Cpu)?)?;
        let weight = backend.place(&Tensor::new(&[[0f32], [-18.0]], &Device::Cpu)?)?;
        let got = head_loss(&x, &weight, &[0], &options(1.0, 1))?.weight_grad.unwrap().get(1)?;
        assert_close(
            &format!("{backend:?}"),
            &got,
            &Tensor::new(&[(-18f32).exp()], &Device::Cpu)?,
            tolerance(&backend),
        )?;
    }
    Ok(())
}

#[test]
fn takes_no_tokens_and_refuses_bad_labels() -> Result<()> {
    for backend in backends()? {
        let weight = backend.random((5, 8), 2)?;
        let got = head_loss(&backend.random((0, 8), 1)?, &weight, &[], &options(1.0, 4))?;
        assert_eq!(values(&got.loss_sum)?, [0.0]);
        assert_eq!(got.input_grad.unwrap().dims(), [0, 8]);
        assert_eq!(values(&got.weight_grad.unwrap())?, [0.0; 40]);

        let x = backend.random((2, 8), 1)?;
        assert_refused(head_loss(&x, &weight, &[0, 5], &options(1.0, 4)), "label 5 is past the end");
        assert_refused(head_loss(&x, &weight, &[0], &options(1.0, 4)), "a row for each label");
        assert_refused(head_loss(&x, &weight, &[0, 1], &options(1.0, 0)), "chunk_tokens");
    }
    Ok(())
}

fn log_softmax(logits: &Tensor) -> Result<Tensor> {
    logits.broadcast_sub(&logits.log_sum_exp(1)?.unsqueeze(1)?)
}

#[test]
fn each_tokens_weight_multiplies_its_gradients() -> Result<()> {
    for backend in backends()? {
        let (x, weight, labels) = (backend.random((13, 24), 1)?, backend.random((101, 24), 2)?, labels(13, 101));
        let (inputs, weights) = ([tracked(&x)?, tracked(&weight)?], backend.f32().random(13, 3)?);
        let all = log_softmax(&(inputs[0].matmul(&inputs[1].t()?)? * 0.7)?)?;
        let losses = all.gather(&Tensor::new(&labels[..], &Device::Cpu)?.unsqueeze(1)?, 1)?.squeeze(1)?.neg()?;
        let target = HeadTarget::Labels { labels: &labels, weights: Some(&weights) };
        let (got, what) = (head_loss_against(&x, &weight, None, target, &options(0.7, 4))?.0, format!("{backend:?}"));
        assert_close(&what, &got.losses, &losses, tolerance(&backend))?;
        for (got, expected) in
            [got.input_grad, got.weight_grad].into_iter().zip(gradients(&losses, &weights, inputs.each_ref())?)
        {
            assert_close(&what, &got.unwrap(), &expected, tolerance(&backend))?;
        }
    }
    Ok(())
}

#[test]
fn a_divergence_from_a_teacher_matches_its_definition() -> Result<()> {
    for backend in backends()? {
        for (vocabulary, beta, logit_cap) in
            [(101, 0.3, None), (1024, 0.0, None), (49_157, 1.0, None), (101, 0.9, Some(1.5))]
        {
            let (x, weight) = (backend.random((7, 16), 1)?, backend.random((vocabulary, 16), 2)?);
            let teacher = backend.place(&(random((7, vocabulary), 3)? * 4.0)?)?;
            let exact = |tensor| on_host(tensor)?.to_dtype(DType::F64);
            let inputs = [Var::from_tensor(&exact(&x)?)?, Var::from_tensor(&exact(&weight)?)?];
            let mut logits = (inputs[0].matmul(&inputs[1].t()?)? * 0.75)?;
            if let Some(cap) = logit_cap.map(f64::from) {
                logits = ((logits / cap)?.tanh()? * cap)?;
            }
            let (own, other, share) = (log_softmax(&logits)?, log_softmax(&exact(&teacher)?)?, f64::from(beta));
            let divergence = |from: &Tensor, to: &Tensor| (from.exp()? * (from - to)?)?.sum_all();
            let mixture = ((other.exp()? * share)? + (own.exp()? * (1.0 - share))?)?.log()?;
            let loss = match beta {
                0.0 => divergence(&other, &own),
                1.0 => divergence(&own, &other),
                _ => (divergence(&other, &mixture)? * share)? + divergence(&own, &mixture)? * (1.0 - share),
            }?;
            let target = HeadTarget::Teacher { logits: &|first, count| teacher.narrow(0, first, count), beta };
            let got = head_loss_against(&x, &weight, None, target, &HeadOptions { logit_cap, ..options(0.75, 3) })?.0;
            let (grads, what) = (loss.backward()?, format!("{backend:?}, {vocabulary}, {beta}"));
            assert_close(&what, &got.loss_sum, &loss, tolerance(&backend))?;
            for (got, input) in [got.input_grad, got.weight_grad].into_iter().zip(&inputs) {
                assert_close(&what, &got.unwrap(), grads.get(input).unwrap(), tolerance(&backend))?;
            }
        }
    }
    Ok(())
}
