//! Encoders, and the models of sentence embeddings.

use super::{contiguous_values, tie, typed_like, wider_constructor};
use crate::edit::{body, replace, Edit};
use crate::edits::{angles_in_f32, field, join, Edits};

pub fn all() -> Edits {
    vec![
        // In a narrow type f32's lowest value is infinite, and its product with a mask's 0 is not a number.
        ("models/bert.rs", vec![replace("get_extended_attention_mask", "f32::MIN", "crate::training::lowest(dtype)")]),
        ("models/debertav2.rs", debertav2()),
        ("models/distilbert.rs", distilbert()),
        ("models/jina_bert.rs", vec![typed_like("BertEncoder::forward", "..seq_len, ..seq_len))?", "xs")]),
        ("models/modernbert.rs", modernbert()),
        ("models/nvembed_v2/embedding.rs", nvembed_v2_encoder()),
        ("models/nvembed_v2/model.rs", nvembed_v2()),
        ("models/stella_en_v5.rs", stella_en_v5()),
        ("models/xlm_roberta.rs", xlm_roberta()),
    ]
}

fn debertav2() -> Vec<Edit> {
    let convolve = "crate::training::debertav2::convolve(self, _hidden_states, _residual_states, _input_mask)";
    vec![
        replace("DebertaV2Embeddings::forward", ".add(&position_embeddings)", ".broadcast_add(&position_embeddings)"),
        replace("XSoftmax::apply", "output = rmask.where_cond(&t_zeroes, &output)?;", ""),
        body("ConvLayer::forward", convolve),
        replace(
            "DebertaV2DisentangledSelfAttention::forward",
            "XSoftmax::apply(&attention_scores, attention_mask, D::Minus1, &self.device)?",
            "{ let attention_scores = attention_scores.to_dtype(DType::F32)?; $0.to_dtype(value_layer.dtype())? }",
        ),
        typed_like(
            "DebertaV2DisentangledSelfAttention::disentangled_attention_bias",
            "Tensor::new(&[0 as f32], &self.device)?",
            "query_layer",
        ),
        // The encoder reads this table as a whole, so it has to stay gathered.
        replace(
            "DebertaV2Encoder::load",
            "let norm_rel_ebd =",
            "rel_embeddings.as_ref().map(Embedding::embeddings); $0",
        ),
        replace("DebertaV2NERModel::load", "linear_no_bias", "linear"),
    ]
}

fn distilbert() -> Vec<Edit> {
    vec![
        replace("HiddenActLayer::forward", "xs.gelu()", "xs.gelu_erf()"),
        typed_like("MultiHeadSelfAttention::forward", "softmax(&scores, candle::D::Minus1)?", "v"),
    ]
}

/// The masks stay in f32: in a narrow type, a window that holds only padding would have no finite score.
fn modernbert() -> Vec<Edit> {
    let forward = "ModernBertAttention::forward";
    let wide = replace(forward, ".broadcast_add(attention_mask)", ".to_dtype(attention_mask.dtype())?$0");
    join([angles_in_f32(), vec![wide, typed_like(forward, "softmax(&att, D::Minus1)?", "v")]])
}

fn nvembed_v2_encoder() -> Vec<Edit> {
    let lowest = body("get_dtype_min_val", "crate::training::lowest(dtype).into()");
    join([angles_in_f32(), vec![lowest, contiguous_values("Attention::forward", "value_states")]])
}

/// Upstream has the sizes of the 7B model written in.
fn nvembed_v2() -> Vec<Edit> {
    let (parameters, arguments) = ("cfg: &Config, vb: VarBuilder", "&Config::config_7b_v0_1(false), vb");
    vec![
        wider_constructor("Model", "new(vb: VarBuilder)", "with_config", parameters, arguments),
        replace("Model::new", "let cfg = Config::config_7b_v0_1(false);", ""),
        replace("Model::new", "let dim = 4096;", "let dim = cfg.hidden_size;"),
        replace("Model::new", "None, 8, 4096", "None, 8, dim"),
    ]
}

/// Upstream joins the weights of the queries, keys and values as it loads. This joins their outputs.
fn stella_en_v5() -> Vec<Edit> {
    let apart = "[(q_w, q_b), (k_w, k_b), (v_w, v_b)].map(|(w, b)| Linear::from_weights(w, Some(b))).to_vec()";
    let joined =
        "Tensor::cat(&self.qkv_proj.iter().map(|part| part.forward(xs)).collect::<Result<Vec<_>>>()?, D::Minus1)";
    let new = "Attention::new";
    join([
        angles_in_f32(),
        vec![
            replace("Attention", "qkv_proj: Linear", "qkv_proj: Vec<Linear>"),
            replace(new, "let qkv_w = Tensor::cat(&[&q_w, &k_w, &v_w], 0)?;", ""),
            replace(new, "let qkv_b = Tensor::cat(&[&q_b, &k_b, &v_b], 0)?;", ""),
            replace(new, "Linear::from_weights(qkv_w, Some(qkv_b))", apart),
            replace(new, r#"linear(hidden_sz, 3 * num_heads * head_dim, vb.pp("qkv_proj"))?"#, "vec![$0]"),
            replace("Attention::forward", "self.qkv_proj.forward(xs)", joined),
            replace("EmbeddingModel::forward", "DType::F32", "self.lm_head.inner.dtype()"),
        ],
    ])
}

fn xlm_roberta() -> Vec<Edit> {
    let table = "roberta.embeddings.word_embeddings";
    // bf16 cannot count past 256.
    let count_in_f32 = |code: &str| {
        let old = format!("{code}.to_dtype(input_embeddings.dtype())");
        replace("XLMRobertaEmbeddings::forward", &old, &format!("{code}.to_dtype(DType::F32)"))
    };
    join([
        field("XLMRobertaLMHead", "XLMRobertaLMHead::new", "bias", "Tensor", r#"vb.get(cfg.vocab_size, "bias")?"#),
        vec![
            replace(
                "XLMRobertaLMHead::forward",
                "broadcast_matmul(shared_embeddings)?",
                "$0.broadcast_add(&self.bias)?",
            ),
            tie("XLMRobertaForMaskedLM::new", r#"vb.pp("roberta"))?;"#, table),
            count_in_f32(".ne(self.padding_idx)?"),
            count_in_f32("try_from(self.padding_idx)?"),
        ],
    ])
}
