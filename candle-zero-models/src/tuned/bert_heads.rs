//! BERT's heads. Each takes only the tokens that have a label through a dense layer and then a linear one.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor};
use candle_nn::{Init, VarBuilder};
use candle_zero::{Block, Needs, Param, may_be_new};
use candle_zero_kernels::{self as kernels, Activation, Lookup, Target};

use super::bert_config::BertConfig;
use super::ends::{Head, among_all_tokens, load_table};
use super::norm::{Norm, NormSaved, Normed};
use super::projection::Projection;
use super::tokens::{Noise, Place, Tokens, dropped};
use crate::{Batch, Sample};

/// Those of this rank's tokens that have a label or, if none has, its first one.
pub(super) struct Picked {
    rows: Lookup,
    labels: Vec<Option<u32>>,
    noise: Noise,
    tokens: Tokens,
}

impl Picked {
    /// `label` gets each sample with each of its positions.
    pub fn new(batch: &Batch, tokens: &Tokens, label: impl Fn(&Sample, usize) -> Option<u32>) -> Result<Self> {
        let places = batch.samples.iter().enumerate();
        let places = places.flat_map(|(index, sample)| (0..sample.input_ids.len()).map(move |at| (index, at)));
        let held = tokens.share.select(places.map(|(index, at)| ((index, at), label(&batch.samples[index], at))));
        let mut rows: Vec<u32> = (0..).zip(&held).filter_map(|(row, (_, label))| label.map(|_| row)).collect();
        rows.resize(rows.len().max(1), 0);
        let (places, labels): (Vec<_>, _) = rows.iter().map(|&row| held[row as usize]).unzip();
        let device = tokens.share.sharers.device();
        let noise = Noise::of_places(batch.dropout_keys.as_deref(), places, device)?;
        Ok(Self { rows: Lookup::new(&rows, device)?, labels, noise, tokens: tokens.clone() })
    }
}

struct Transform {
    dense: Projection,
    activation: Activation,
    norm: Norm,
    dropout: f32,
}

/// A head that the weights lack starts at random.
pub(super) struct Predictor {
    transform: Arc<Transform>,
    head: Head,
}

impl Predictor {
    pub fn of_words(config: &BertConfig, vb: &VarBuilder<'static>, embedding: &Param) -> Result<Self> {
        let vb = may_be_new(vb.pp("cls.predictions"));
        let transform = Transform {
            dense: config.dense(&vb.pp("transform"), config.width, config.width)?,
            activation: config.activation,
            norm: config.norm(&vb.pp("transform"))?,
            dropout: 0.0,
        };
        Self::new(transform, embedding.clone(), &vb)
    }

    pub fn of_classes(
        config: &BertConfig,
        body: &VarBuilder<'static>,
        vb: &VarBuilder<'static>,
        classes: usize,
    ) -> Result<Self> {
        let pooler = Transform {
            dense: config.dense(&may_be_new(body.pp("pooler")), config.width, config.width)?,
            activation: Activation::Tanh,
            norm: Norm::default(),
            dropout: config.classifier_dropout,
        };
        let vb = may_be_new(vb.clone());
        Self::new(pooler, load_table(&vb, (classes, config.width), config.init_std, true)?, &vb)
    }

    fn new(transform: Transform, weight: Param, vb: &VarBuilder) -> Result<Self> {
        let bias = Param::load(vb, weight.dims()[0], "bias", Init::Const(0.0))?;
        Ok(Self { transform: Arc::new(transform), head: Head { bias: Some(bias), ..Head::new(weight) } })
    }

    /// A row for each picked token.
    pub fn features(&self, hidden: &Tensor, Picked { rows, noise, .. }: &Picked) -> Result<Tensor> {
        super::run(
            TransformCall { transform: self.transform.clone(), rows: rows.clone(), noise: noise.clone() },
            &[hidden],
        )
    }

    pub fn loss_sum(&self, features: &Tensor, picked: &Picked) -> Result<Tensor> {
        self.head.loss_of_rows(features, &picked.labels, Some(&picked.tokens))
    }

    /// How many labels are their rows' likeliest, outside training.
    pub fn count_correct(&self, features: &Tensor, picked: &Picked) -> Result<usize> {
        let likeliest = self.head.logits(features)?.to_dtype(DType::F32)?.argmax(1)?.to_vec1::<u32>()?;
        Ok(likeliest.into_iter().zip(&picked.labels).filter(|&(class, label)| Some(class) == *label).count())
    }
}

struct TransformCall {
    transform: Arc<Transform>,
    rows: Lookup,
    noise: Noise,
}

struct TransformSaved {
    tokens: usize,
    picked: Tensor,
    projected: Tensor,
    norm: NormSaved,
}

impl Block for TransformCall {
    type Saved = TransformSaved;

    fn params(&self) -> Vec<&Param> {
        self.transform.dense.params().chain(self.transform.norm.params()).collect()
    }

    fn recomputes(&self) -> bool {
        false
    }

    fn forward(&self, inputs: &[Tensor], _: &Needs) -> Result<(Vec<Tensor>, TransformSaved)> {
        let Transform { dense, activation, norm, dropout } = &*self.transform;
        let picked = kernels::embedding(&inputs[0], &self.rows)?;
        let projected = dense.forward(&picked, &self.noise)?;
        let Normed { y, saved } = norm.forward(&kernels::activate(&projected, *activation, false)?)?;
        let y = dropped(y, &self.noise.at(Place::FinalNorm, *dropout))?;
        Ok((vec![y], TransformSaved { tokens: inputs[0].dim(0)?, picked, projected, norm: saved }))
    }

    fn backward(&self, saved: TransformSaved, output_grads: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>> {
        let Transform { dense, activation, norm, dropout } = &*self.transform;
        let dy = dropped(super::only(output_grads)?, &self.noise.at(Place::FinalNorm, *dropout))?;
        let d_activated = norm.backward(saved.norm, &dy, None)?;
        let d_projected = kernels::activate_backward(&saved.projected, &d_activated, *activation, false)?;
        let d_picked = dense.backward(&saved.picked, &d_projected, &self.noise)?;
        Ok(vec![Some(among_all_tokens(&d_picked, &self.rows, saved.tokens)?)])
    }
}

/// The weighted loss of the words plus that of the classes. As a block it keeps candle's ops out of the graph, whose
/// kernels a GPU's driver takes seconds to compile.
pub(super) struct BothLosses {
    /// A block belongs to its parameters' units, and this one's is always present.
    pub words: Param,
    pub word_weight: Tensor,
}

impl BothLosses {
    fn weighted(&self, scalar: &Tensor) -> Result<Tensor> {
        let product = Target { tensor: kernels::empty((), DType::F32, scalar.device())?, accumulate: false };
        kernels::store(scalar, Some(&self.word_weight), &product).map(|()| product.tensor)
    }
}

impl Block for BothLosses {
    type Saved = ();

    fn params(&self) -> Vec<&Param> {
        vec![&self.words]
    }

    fn recomputes(&self) -> bool {
        false
    }

    fn forward(&self, inputs: &[Tensor], _: &Needs) -> Result<(Vec<Tensor>, ())> {
        let sum = self.weighted(&inputs[0])?;
        super::add_to(&sum, &inputs[1]).map(|()| (vec![sum], ()))
    }

    fn backward(&self, (): (), output_grads: Vec<Option<Tensor>>) -> Result<Vec<Option<Tensor>>> {
        let dy = super::only(output_grads)?;
        Ok(vec![Some(self.weighted(&dy)?), Some(dy)])
    }
}
