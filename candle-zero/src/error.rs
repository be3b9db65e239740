//! Errors that a program can act on.
//!
//! Every function returns candle's [`Error`], so that `?` works in model code. Where the cause has a type, [`cause`]
//! finds it:
//!
//! ```
//! use candle_core::Device;
//! use candle_zero::error::{EngineError, cause};
//! use candle_zero::{Engine, Group, Weights, ZeroConfig};
//!
//! let mut zero = Engine::new(ZeroConfig::stage3(), Group::single(&Device::Cpu))?;
//! let error = zero.load(&Weights::random(), |vb| vb.get(4, "weight")?.sqr()).unwrap_err();
//! assert!(matches!(cause(&error), Some(EngineError::ComputesWhileLoading { .. })));
//! # Ok::<(), candle_core::Error>(())
//! ```

use candle_core::{DType, Error};

use crate::names::sample_of;

/// What an [`Engine`](crate::Engine) refuses to train on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum EngineError {
    /// Two ranks were given other settings, models or weights.
    #[error(
        "the ranks disagree on {subject}: rank {} has {}, but rank {} has {}. Every rank needs the same settings, \
         model and weights",
        ranks[0], values[0], ranks[1], values[1]
    )]
    RanksDisagree {
        /// The first setting or tensor that differs.
        subject: String,
        /// The two ranks.
        ranks: [usize; 2],
        /// What each of them has.
        values: [String; 2],
    },
    /// An engine was asked to load a second model.
    #[error(
        "an engine holds one model, and tensors with the same name are one tensor there. Build all parts of that \
         model in one `load`, each once. For a frozen second model, such as a reference or a teacher, load it into an \
         engine of its own: `Engine::new(ZeroConfig::inference(), group.clone())`"
    )]
    SecondModel,
    /// The model computed with a weight inside `load`.
    #[error(
        "the model computes with a weight while it is being built, when weights have no values: the result could not \
         follow the training, so compute it in the forward instead ({original})"
    )]
    ComputesWhileLoading {
        /// candle's error.
        original: Error,
    },
    /// A weight was used outside its unit.
    #[error(
        "a weight was used outside its unit, where it has no values: use it inside that unit's `Unit::run`, or load \
         it outside any `Unit` ({original})"
    )]
    ReleasedWeight {
        /// candle's error.
        original: Error,
    },
    /// The loss reaches a variable that the engine would never update.
    #[error(
        "the loss depends on a `Var` of shape {shape:?} that this engine does not own, and would never update. Build \
         it inside `Engine::load` from that call's `VarBuilder`, not from a `VarMap`, with `may_be_new(vb)` if the \
         weights lack it. If it is a constant or another engine's, detach it, and if it is a unit's input, pass it \
         to `Unit::run`"
    )]
    ForeignVar {
        /// The variable's dimensions.
        shape: Vec<usize>,
    },
    /// The loss reaches a unit of another engine.
    #[error(
        "the loss depends on a model of another engine, through which this one cannot take gradients: run that model \
         inside its own engine's `no_grad`, or load both into one engine, under different names"
    )]
    ForeignModel,
    /// The loss went through `Tensor::backward`.
    #[error("a loss that depends on sharded weights must go through `Engine::backward`, not `Tensor::backward`")]
    BackwardWithoutEngine,
    /// A unit's second run gave other outputs than its first.
    #[error(
        "the unit of {tensor} gave another result when it was recomputed, so its gradients would be wrong. A forward \
         must keep no state and draw no random numbers of its own, as candle-nn's dropout does (candle-zero-nn's is \
         safe)"
    )]
    RecomputeDiffers {
        /// The unit's first tensor.
        tensor: String,
    },
    /// The first step left trainable tensors without a gradient.
    #[error(
        "these trainable tensors got no gradient: {}. {CUT} If they are unused on purpose, name them in `freeze` or \
         `allow_unused`",
        sample_of(tensors)
    )]
    NoGradient {
        /// Their names.
        tensors: Vec<String>,
    },
    /// The first step's gradient reached only some of the parts into which a fused layer's output is split.
    #[error(
        "the output of these tensors is split, and some parts of it got no gradient: {}. {CUT} If those parts are \
         unused on purpose, name the tensors in `allow_unused`",
        sample_of(tensors)
    )]
    PartialGradient {
        /// Their names.
        tensors: Vec<String>,
    },
}

const CUT: &str = "An op may have cut the graph, as candle-nn's fused norms, softmax, rope and KV caches do \
                   (candle-zero-nn's do not).";

impl From<EngineError> for Error {
    fn from(error: EngineError) -> Self {
        typed(error)
    }
}

/// candle's error for `error`, with the same message, in which [`cause`] finds it again.
pub fn typed(error: impl std::error::Error + Send + Sync + 'static) -> Error {
    // `Error::wrap` keeps only the message. This variant keeps the value, and adds no words.
    Error::Io(std::io::Error::other(error))
}

/// The error of type `E` behind `error`, whatever context, path or backtrace has been added since.
pub fn cause<E: std::error::Error + 'static>(error: &Error) -> Option<&E> {
    match bare(error) {
        Error::Io(io) => io.get_ref().and_then(|inner| inner.downcast_ref()).or_else(|| as_type(io)),
        Error::Cuda(inner) | Error::WrappedContext { wrapped: inner, .. } => inner.downcast_ref(),
        _ => None,
    }
}

fn as_type<'a, E: std::error::Error + 'static>(error: &'a (dyn std::error::Error + 'static)) -> Option<&'a E> {
    error.downcast_ref()
}

fn bare(error: &Error) -> &Error {
    match error {
        Error::WithBacktrace { inner, .. } | Error::Context { inner, .. } | Error::WithPath { inner, .. } => {
            bare(inner)
        }
        Error::WrappedContext { wrapped, .. } => wrapped.downcast_ref().map_or(error, bare),
        _ => error,
    }
}

/// Turns candle's complaint about the type `F4`, which a weight has while it is released, into
/// [`EngineError::ReleasedWeight`]. Any other error stays as it is.
///
/// The engine, units and [`Group::threads`](crate::Group::threads) do this to the errors that pass through them.
pub fn explain(error: Error) -> Error {
    if is_about_a_released_weight(&error) { EngineError::ReleasedWeight { original: error }.into() } else { error }
}

pub(crate) fn is_about_a_released_weight(error: &Error) -> bool {
    #[cfg(feature = "cuda")]
    {
        use candle_core::cuda::CudaError::{UnexpectedDType, UnsupportedDtype};
        if let Some(UnsupportedDtype { dtype: DType::F4, .. } | UnexpectedDType { got: DType::F4, .. }) = cause(error) {
            return true;
        }
    }
    matches!(
        bare(error),
        Error::DTypeMismatchBinaryOp { lhs: DType::F4, .. }
            | Error::DTypeMismatchBinaryOp { rhs: DType::F4, .. }
            | Error::UnsupportedDTypeForOp(DType::F4, _)
            | Error::UnexpectedDType { got: DType::F4, .. }
    )
}
