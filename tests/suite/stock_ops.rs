//! candle-zero-nn's ops and layers give candle-nn's values, and gradients that match finite differences.

use candle_core::{D, DType, Device, IndexOp, Module, ModuleT, Result, Tensor, Var};
use candle_zero::ZeroConfig;
use candle_zero_nn::attention::{self, AttnMask};
use candle_zero_nn::{self as nn, Activation, VarBuilder};

use crate::stock_support::*;
use crate::support::{Tensors, distance, norm};

type Op = fn(&[Tensor]) -> Result<Tensor>;

/// `op` must have the gradients of its own values, for each input, and the values of `same`, tracked or not.
#[track_caller]
fn check(
    what: &str,
    shapes: &[&[usize]],
    op: impl Fn(&[Tensor]) -> Result<Tensor>,
    same: impl Fn(&[Tensor]) -> Result<Tensor>,
) {
    let names: Vec<String> = (0..shapes.len()).map(|at| format!("input {at}")).collect();
    let inputs: Vec<Tensor> = names.iter().zip(shapes).map(|(name, &shape)| noise(shape, name)).collect();
    let vars: Vec<Tensor> = inputs.iter().map(|input| Var::from_tensor(input).unwrap().into_inner()).collect();
    let (expected, tracked) = (same(&inputs).expect(what), op(&vars).expect(what));
    for actual in [&op(&inputs).expect(what), &tracked] {
        assert!(distance(actual, &expected) <= 1e-5 * norm(&expected), "{what}: the values differ");
    }
    let grads = score(&tracked).and_then(|loss| loss.backward()).expect(what);
    let gradients = vars.iter().map(|var| grads.get(var).unwrap_or_else(|| panic!("{what} cuts the graph")).detach());
    let named = |tensors: Vec<Tensor>| names.iter().cloned().zip(tensors).collect::<Tensors>();
    let loss =
        |moved: &Tensors| score(&op(&names.iter().map(|name| moved[name].clone()).collect::<Vec<_>>())?)?.to_scalar();
    check_slopes(&named(inputs), &named(gradients.collect()), loss).expect(what);
}

/// Checks an expression in which `nn` is candle-zero-nn against the same one in which it is candle-nn.
macro_rules! like_candle {
    ($shapes:expr, |$x:ident| $body:expr) => {{
        let upstream: Op = |$x| {
            use candle_nn as nn;
            $body
        };
        check(stringify!($body), $shapes, |$x| $body, upstream)
    }};
}

fn angles() -> (Tensor, Tensor) {
    let angles = noise((3, 2), "angles");
    (angles.cos().unwrap(), angles.sin().unwrap())
}

#[test]
fn norms_softmax_and_rope() {
    like_candle!(&[&[2, 3, 6]], |x| nn::ops::swiglu(&x[0]));
    like_candle!(&[&[2, 3, 5], &[5]], |x| nn::ops::rms_norm(&x[0], &x[1], 1e-3));
    like_candle!(&[&[2, 3, 5], &[5], &[5]], |x| nn::ops::layer_norm(&x[0], &x[1], &x[2], 1e-3));
    like_candle!(&[&[2, 3, 5], &[5]], |x| nn::RmsNorm::new(x[1].clone(), 1e-3).forward(&x[0]));
    like_candle!(&[&[2, 5, 3], &[5]], |x| nn::RmsNorm::new(x[1].clone(), 1e-3).forward(&x[0].t()?));
    like_candle!(&[&[2, 5], &[5], &[5]], |x| nn::LayerNorm::new(x[1].clone(), x[2].clone(), 1e-3).forward(&x[0]));
    like_candle!(&[&[2, 3, 5]], |x| nn::ops::softmax_last_dim(&x[0]));
    like_candle!(&[&[2, 3, 5]], |x| nn::ops::silu(&x[0]));
    like_candle!(&[&[2, 2, 3, 4]], |x| nn::rotary_emb::rope(&x[0], &angles().0, &angles().1));
    like_candle!(&[&[2, 2, 3, 4]], |x| nn::rotary_emb::rope_i(&x[0], &angles().0, &angles().1));
    like_candle!(&[&[2, 3, 2, 4]], |x| nn::rotary_emb::rope_thd(&x[0], &angles().0, &angles().1));
    like_candle!(&[&[2, 2, 3, 4], &[3, 2], &[3, 2]], |x| nn::rotary_emb::rope(&x[0], &x[1], &x[2]));
    like_candle!(&[&[2, 2, 3, 4], &[3, 2], &[3, 2]], |x| nn::rotary_emb::rope_i(&x[0], &x[1], &x[2]));
    like_candle!(&[&[2, 3, 2, 4], &[3, 2], &[3, 2]], |x| nn::rotary_emb::rope_thd(&x[0], &x[1], &x[2]));
}

#[test]
fn flash_attention() {
    let qkv: &[&[usize]] = &[&[1, 3, 4, 2], &[1, 5, 2, 2], &[1, 5, 2, 2]];
    let masks =
        [AttnMask::None, AttnMask::causal_with_offset(2), AttnMask::causal(), AttnMask::Mask(noise((1, 3, 5), "mask"))];
    for (mask, cap) in masks.iter().flat_map(|mask| [(mask, None), (mask, Some(1.5))]) {
        check(
            &format!("flash_attn with {mask:?} and a cap of {cap:?}"),
            qkv,
            |x| attention::flash_attn::<f32>(&x[0], &x[1], &x[2], 0.7, mask.clone(), None, cap),
            |x| candle_nn::attention::flash_attn::<f32>(&x[0], &x[1], &x[2], 0.7, mask.clone(), None, cap),
        );
    }
    let window = attention::causal_mask(3, 2, Some(2), DType::F32, &Device::Cpu).unwrap().squeeze(0).unwrap();
    check(
        "fused, with a window",
        qkv,
        |x| attention::fused(&x[0], &x[1], &x[2], 0.7, true, Some(2)),
        |x| {
            let mask = AttnMask::Mask(window.clone());
            candle_nn::attention::flash_attn::<f32>(&x[0], &x[1], &x[2], 0.7, mask, None, None)?.transpose(1, 2)
        },
    );
}

#[test]
fn attention_over_samples_of_different_lengths() {
    let [queries, keys] = [[2u32, 3], [4, 3]].map(|lengths| Tensor::new(&lengths, &Device::Cpu).unwrap());
    let slopes = Tensor::new(&[0.5f32, 0.25], &Device::Cpu).unwrap();
    let forms = [
        [attention::flash_attn_varlen_cpu, candle_nn::attention::flash_attn_varlen_cpu],
        [attention::flash_attn_varlen_unfused, candle_nn::attention::flash_attn_varlen_unfused],
    ];
    let reaches = [
        (true, None, None, None),
        (false, None, None, Some(&slopes)),
        (false, Some(1), Some(1), None),
        (true, Some(1), None, Some(&slopes)),
    ];
    for (form, (causal, left, right, slopes)) in forms.into_iter().flat_map(|form| reaches.map(|reach| (form, reach))) {
        let (queries, keys) = (&queries, &keys);
        let [ours, upstream] = form.map(|run| {
            move |x: &[Tensor]| run(&x[0], &x[1], &x[2], slopes, queries, keys, 3, 4, 0.7, causal, left, right)
        });
        check(&format!("{:?}", (causal, left, right)), &[&[5, 2, 2], &[7, 1, 2], &[7, 1, 2]], ours, upstream);
    }
}

#[test]
fn kv_caches() {
    macro_rules! after_two_appends {
        ($cache:expr) => {
            like_candle!(&[&[2, 2, 3], &[2, 2, 3], &[2, 3, 3], &[2, 3, 3]], |x| {
                let mut cache = $cache;
                cache.append(&x[0], &x[1])?;
                let (k, v) = cache.append(&x[2], &x[3])?;
                Tensor::cat(&[k, v], 0)
            })
        };
    }
    after_two_appends!(nn::kv_cache::KvCache::new(1, 4));
    after_two_appends!(nn::kv_cache::ConcatKvCache::new(1));
    after_two_appends!(nn::kv_cache::RotatingKvCache::new(1, 4));
    after_two_appends!(nn::kv_cache::RotatingKvCache::new(1, 8));
    like_candle!(&[&[2, 3]], |x| {
        let mut cache = nn::kv_cache::Cache::new(1, 4);
        cache.append(&noise((2, 2), "constant"))?;
        cache.append(&x[0])?;
        Ok(cache.current_data()?.unwrap())
    });
    like_candle!(&[&[2, 3]], |x| {
        let mut cache = nn::kv_cache::RotatingCache::new(1, 3);
        cache.append(&noise((2, 2), "constant"))?;
        cache.append(&x[0])
    });
}

#[test]
fn convolutions_and_pooling() {
    like_candle!(&[&[2, 4, 9], &[6, 2, 3], &[6]], |x| {
        let config = nn::Conv1dConfig { padding: 1, stride: 3, dilation: 2, groups: 2, ..Default::default() };
        nn::Conv1d::new(x[1].clone(), Some(x[2].clone()), config).forward(&x[0])
    });
    like_candle!(&[&[2, 4, 6, 5], &[6, 2, 3, 2], &[6]], |x| {
        let config = nn::Conv2dConfig { padding: 1, stride: 2, groups: 2, ..Default::default() };
        nn::Conv2d::new(x[1].clone(), Some(x[2].clone()), config).forward(&x[0])
    });
    like_candle!(&[&[2, 4, 5], &[4, 3, 3], &[6]], |x| {
        let config = nn::ConvTranspose1dConfig { padding: 1, output_padding: 1, stride: 2, dilation: 1, groups: 2 };
        nn::ConvTranspose1d::new(x[1].clone(), Some(x[2].clone()), config).forward(&x[0])
    });
    like_candle!(&[&[2, 2, 3, 4], &[2, 3, 3, 3], &[3]], |x| {
        let config = nn::ConvTranspose2dConfig { padding: 1, output_padding: 1, stride: 2, dilation: 2 };
        nn::ConvTranspose2d::new(x[1].clone(), Some(x[2].clone()), config).forward(&x[0])
    });
    for (size, stride) in [(2, 2), (3, 2)] {
        let pooled = |x: &[Tensor]| x[0].max_pool2d_with_stride(size, stride);
        check("max_pool2d", &[&[1, 2, 6, 7]], |x| nn::ops::max_pool2d(&x[0], size, stride), pooled);
    }
}

/// candle-nn's own layers get these wrong on the CPU.
#[test]
fn a_batch_gives_what_its_samples_give_alone() {
    let linear: Op = |x| nn::Linear::new(x[1].clone(), None).forward(&x[0].t()?);
    let spread: Op = |x| nn::ConvTranspose1d::new(x[1].clone(), None, Default::default()).forward(&x[0]);
    let convolve: Op = |x| nn::Conv1d::new(x[1].clone(), None, Default::default()).forward(&x[0]);
    for (what, weight, op) in
        [("linear", &[5, 4][..], linear), ("spread", &[4, 5, 2], spread), ("conv", &[5, 4, 2], convolve)]
    {
        check(what, &[&[2, 4, 3], weight], op, |x| {
            Tensor::cat(&[op(&[x[0].i(..1)?, x[1].clone()])?, op(&[x[0].i(1..)?, x[1].clone()])?], 0)
        });
    }
}

#[test]
fn every_activation() {
    use Activation::*;
    let smooth = [Gelu, NewGelu, GeluPytorchTanh, Silu, Sigmoid, Swiglu, Swish, Mish, Elu(0.7)];
    for activation in smooth.into_iter().chain([Relu, Relu2, Relu6, HardSigmoid, HardSwish, LeakyRelu(0.1)]) {
        let op = |x: &[Tensor]| activation.forward(&(&x[0] * 2.0)?);
        check(&format!("{activation:?}"), &[&[3, 6]], op, op);
    }
}

/// Every kind of layer in one unit each, reached through strided token ids, views and a first-token slice.
fn all_layers(vb: VarBuilder<'static>) -> Result<impl Fn() -> Result<Tensor> + use<>> {
    let vb = |index: usize| vb.pp("layers").pp(index);
    let (embedding, rms) = (nn::embedding(7, 4, vb(0))?, nn::rms_norm(4, 1e-3, vb(1))?);
    let (norm, bare) = (nn::layer_norm(4, 1e-3, vb(2))?, nn::layer_norm_no_bias(4, 1e-3, vb(3))?);
    let (conv, group) = (nn::conv1d(4, 4, 2, Default::default(), vb(4))?, nn::group_norm(2, 4, 1e-3, vb(5))?);
    let (up, batch) = (nn::conv_transpose1d(4, 4, 2, Default::default(), vb(6))?, nn::batch_norm(4, 1e-3, vb(7))?);
    let (prelu, linear) = (nn::prelu(Some(4), vb(8))?, nn::linear(4, 3, vb(9))?);
    Ok(move || {
        let ids = Tensor::new(&[[1i64, 6], [2, 6], [3, 0], [5, 4]], &Device::Cpu)?.t()?;
        let xs = embedding.forward(&ids)?.apply(&prelu)?.t()?.apply(&rms)?.apply(&norm)?.t()?.apply(&bare)?;
        let xs = batch.forward_t(&xs.apply(&conv)?.apply(&group)?.apply(&up)?, false)?;
        score(&xs.transpose(1, D::Minus1)?.i((.., 0))?.apply(&linear)?)
    })
}

#[test]
fn sharded_layers_on_strided_ids_and_views() {
    let tensors = invent_weights(all_layers).unwrap();
    let ranks = on_ranks(2, ZeroConfig::stage3(), &tensors, all_layers, |zero, loss| {
        zero.backward(&loss()?, 1)?;
        let gradients = zero.gradients()?;
        zero.step()?;
        Ok((gradients, zero.weights()?))
    });
    let (gradients, after) = ranks.unwrap().remove(0);
    for (name, before) in &tensors {
        let is_constant = name.contains("running_");
        assert_eq!(distance(&after[name], before) == 0.0, is_constant, "{name}");
        assert_eq!(gradients.contains_key(name), !is_constant, "{name}");
    }
    check_slopes(&tensors, &gradients, |moved| all_layers(plain(moved))?()?.to_scalar()).unwrap();
}

#[test]
fn the_slope_check_finds_a_cut_graph() {
    let x = Var::from_tensor(&noise((2, 5), "x")).unwrap();
    let loss = |x: &Tensor| score(&(candle_nn::ops::softmax_last_dim(x)? + (x * 0.1)?)?);
    let gradient = loss(&x).unwrap().backward().unwrap().remove(&x).unwrap();
    let named = |tensor: Tensor| Tensors::from([("x".to_owned(), tensor.detach())]);
    assert!(check_slopes(&named(x.detach()), &named(gradient), |moved| loss(&moved["x"])?.to_scalar()).is_err());
}
