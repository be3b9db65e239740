//! A user's own branch among the library's layers, against candle's autograd.

use std::collections::HashMap;

use candle_core::{D, DType, Device, Result, Tensor, Var};
use candle_nn::{Init, VarBuilder};
use candle_zero::{Engine, Group, Param, Placement, Stage, Weights, ZeroConfig};
use candle_zero_layers::{
    Branch, Cost, Embedding, Head, Labels, Layer, Linear, Norm, Part, Pass, Run, Size, Stack, Sublayer, TokenSplit,
    Tokens,
};

use crate::support::*;

const WORDS: usize = 11;
const WIDTH: usize = 6;
const WIDE: usize = 7;
const ROWS: [&[u32]; 5] = [&[1, 2, 3], &[4, 4, 5, 10, 0], &[7, 8], &[9, 1, 6, 2], &[3, 3, 3]];

/// `down(up(x) · gain + offset)`. The gain is kept in bf16, and every rank holds the whole offset.
struct Scaled {
    up: Linear,
    gain: Param,
    offset: Param,
    down: Linear,
}

impl Scaled {
    fn load(vb: &VarBuilder) -> Result<Sublayer<Self>> {
        let linear = |name, inputs, outputs| Linear::load(vb, inputs, &[Part { name, outputs, std: 0.5 }], false);
        let vector = |name| Param::load(vb, WIDE, name, Init::Randn { mean: 1.0, stdev: 0.5 });
        let (gain, offset) = (vector("gain")?.stored_as(DType::BF16)?, vector("offset")?.replicated());
        let branch = Self { up: linear("up", WIDTH, WIDE)?, gain, offset, down: linear("down", WIDE, WIDTH)? };
        Ok(Sublayer::new(Norm::rms(&vb.pp("norm"), WIDTH, 1e-3)?, branch))
    }

    fn gain(&self) -> Result<Tensor> {
        self.gain.weight().inspect(|gain| assert_eq!(gain.dtype(), DType::BF16))?.to_dtype(DType::F32)
    }

    fn hidden(&self, up: &Tensor) -> Result<Tensor> {
        up.broadcast_mul(&self.gain()?)?.broadcast_add(&self.offset.weight()?)
    }
}

impl Branch for Scaled {
    type Saved = Tensor;

    fn is_tokenwise(&self) -> bool {
        true
    }

    fn params(&self) -> Vec<&Param> {
        self.up.params().chain([&self.gain, &self.offset]).chain(self.down.params()).collect()
    }

    fn begin(&self, x: &Tensor, run: &mut Run) -> Result<Tensor> {
        self.up.forward(x, &run.keys)
    }

    fn finish(&self, up: &mut Tensor, residual: Option<&Tensor>, run: &Run) -> Result<Tensor> {
        Ok(self.down.forward_onto(&self.hidden(up)?, residual, &run.keys)?.0)
    }

    fn backward(&self, up: Tensor, x: &Tensor, dy: &Tensor, run: &mut Run) -> Result<Tensor> {
        let d_hidden = self.down.backward(&self.hidden(&up)?, dy, &run.keys)?;
        for (param, terms) in [(&self.gain, (&d_hidden * &up)?), (&self.offset, d_hidden.clone())] {
            param.gradient()?.unwrap().store(&terms.sum(0)?)?;
        }
        self.up.backward(x, &d_hidden.broadcast_mul(&self.gain()?)?, &run.keys)
    }

    fn cost(&self, size: &Size) -> Cost {
        Cost { saved: size.tokens * WIDE as u64, ..Cost::default() }
    }
}

struct Own {
    embedding: Embedding,
    layers: Stack,
    head: Head,
    split: TokenSplit,
}

impl Own {
    fn load(vb: VarBuilder) -> Result<Self> {
        let embedding = Embedding::load(&vb.pp("embed"), (WORDS, WIDTH), 1.0, true)?;
        let layer = |vb: VarBuilder| Ok(Layer::new(Scaled::load(&vb.pp("a"))?, Scaled::load(&vb.pp("b"))?));
        let layers = (0..2).map(|at| layer(vb.pp("layers").pp(at))).collect::<Result<_>>()?;
        Ok(Self { head: Head::load(&vb, &embedding, 1.0, true)?, embedding, layers, split: TokenSplit::of_engine()? })
    }

    /// Each token is to predict itself plus one.
    fn backward(&self, engine: &mut Engine) -> Result<()> {
        for batch in engine.micro_batches(&ROWS, 2) {
            let tokens = Tokens::new(batch.rows(), &self.split)?;
            let labels = batch.rows().iter().map(|row| row.iter().map(|&id| Some((id + 1) % WORDS as u32)));
            let hidden = self.layers.apply(self.embedding.apply(tokens.ids(), None, None)?, &Pass::new(&tokens))?;
            let words = self.head.predict(hidden, Labels::of_samples(labels, tokens.own()), &self.split)?;
            engine.backward(&words.cross_entropy(1.0, None)?, batch.count(words.targets()))?;
        }
        Ok(())
    }
}

fn plain_gradients(masters: Tensors) -> Result<Tensors> {
    let stored = |(name, master): (String, Tensor)| {
        let dtype = if name.ends_with("gain") { DType::BF16 } else { DType::F32 };
        Ok((name, Var::from_tensor(&master.to_dtype(dtype)?.to_dtype(DType::F32)?)?))
    };
    let vars: HashMap<String, Var> = masters.into_iter().map(stored).collect::<Result<_>>()?;
    let (ids, table) = (ROWS.concat(), &vars["embed.weight"]);
    let mut x = table.index_select(&Tensor::new(&ids[..], &Device::Cpu)?, 0)?;
    for branch in ["0.a", "0.b", "1.a", "1.b"] {
        let var = |name| vars[&format!("layers.{branch}.{name}")].as_tensor();
        let normed = x.broadcast_div(&(x.sqr()?.mean_keepdim(D::Minus1)? + 1e-3)?.sqrt()?)?;
        let up = normed.broadcast_mul(var("norm.weight"))?.matmul(&var("up.weight").t()?)?;
        x = (x + up.broadcast_mul(var("gain"))?.broadcast_add(var("offset"))?.matmul(&var("down.weight").t()?)?)?;
    }
    let labels = Tensor::from_iter(ids.iter().map(|id| (id + 1) % WORDS as u32), &Device::Cpu)?;
    let grads = candle_nn::loss::cross_entropy(&x.matmul(&table.t()?)?, &labels)?.backward()?;
    Ok(vars.iter().map(|(name, var)| (name.clone(), grads.get(var).unwrap().clone())).collect())
}

/// Checks the gradients of two steps, so also that an update reaches every rank in each tensor's own type.
pub fn check(mut config: ZeroConfig, group: Group) -> Result<()> {
    (config.optimizer.learning_rate, config.dtype) = (0.05, DType::F32);
    let (what, mut engine) = (format!("{config:?}"), Engine::new(config, group)?);
    let model = engine.load(&Weights::random(), Own::load)?;
    for _ in 0..2 {
        let before = engine.weights()?;
        model.backward(&mut engine)?;
        assert_gradients(&engine.gradients()?, &plain_gradients(before.clone())?, &what);
        engine.step()?;
        assert!(engine.weights()?.iter().all(|(name, after)| distance(after, &before[name]) > 0.01), "{what}");
    }
    Ok(())
}

#[test]
fn a_branch_with_tensors_of_their_own_type_and_ranks_follows_autograd_on_any_layout() -> Result<()> {
    let disk = tempfile::tempdir()?;
    for stage in [Stage::Replicated, Stage::Optimizer, Stage::Gradients, Stage::Weights] {
        let plain = ZeroConfig::new(stage);
        let [mut small, mut hybrid, mut offloaded] = [(); 3].map(|()| plain.clone());
        (small.recompute, small.tile_tokens) = (true, Some(2));
        hybrid.shard_group_size = Some(2).filter(|_| stage != Stage::Replicated);
        (offloaded.offload_optimizer, offloaded.disk_folder) = (Placement::Disk, Some(disk.path().to_owned()));
        offloaded.offload_weights = if stage == Stage::Weights { Placement::Disk } else { Placement::Device };
        for (ranks, config) in [(1, plain.clone()), (3, plain), (2, small), (4, hybrid), (2, offloaded)] {
            in_time(move || Group::threads(ranks, |group| check(config.clone(), group)))?;
        }
    }
    Ok(())
}

#[test]
fn a_checkpoint_of_such_tensors_resumes_under_another_layout() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("checkpoint");
    let step = |model: &Own, engine: &mut Engine| model.backward(engine).and_then(|()| engine.step()).map(drop);
    let unbroken = Group::threads(3, |group| {
        let mut engine = Engine::new(ZeroConfig::stage3(), group)?;
        let model = engine.load(&Weights::random(), Own::load)?;
        step(&model, &mut engine)?;
        engine.save_checkpoint(&path, "", 0)?.finish()?;
        let start = engine.weights()?;
        step(&model, &mut engine).and_then(|()| Ok((start, engine.weights()?)))
    })?;
    let resumed = Group::threads(2, |group| {
        let checkpoint = candle_zero::Checkpoint::open(&path, &group)?;
        let mut engine = Engine::new(ZeroConfig::new(Stage::Optimizer), group)?;
        let model = engine.resume(&checkpoint, &Weights::random(), Own::load)?;
        step(&model, &mut engine).and_then(|()| engine.weights())
    })?;
    assert_weights(&resumed[0], &unbroken[0].1, &unbroken[0].0, "resumed");
    Ok(())
}
