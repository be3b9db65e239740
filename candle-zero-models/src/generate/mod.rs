//! Generation, from the weights where the engine has them.

mod together;

use candle_core::{DType, Device, Result, Tensor, bail};
use candle_zero::Engine;
use candle_zero_kernels::{self as kernels, Draw, mix};

use self::together::Together;
use crate::Model;

/// How answers are written.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// How each token is drawn.
    pub draw: Draw,
    /// An answer also ends with the model's [positions](crate::ModelSpec::longest_answer).
    pub max_new_tokens: usize,
    /// Those that end an answer.
    pub stop_tokens: Vec<u32>,
    /// The most answers that a rank writes at once, which bounds its cache.
    pub max_sequences: usize,
}

impl Sampling {
    /// The default of [`max_sequences`](Self::max_sequences).
    pub const MAX_SEQUENCES: usize = 256;

    /// The likeliest token each time.
    pub fn greedy(max_new_tokens: usize, stop_tokens: &[u32]) -> Self {
        Self {
            draw: Draw::GREEDY,
            max_new_tokens,
            stop_tokens: stop_tokens.to_vec(),
            max_sequences: Self::MAX_SEQUENCES,
        }
    }
}

/// One answer to write.
#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    /// Requests in a row with the same prompt compute and cache it once.
    pub prompt: &'a [u32],
    /// The answer's draws depend on this alone. Derive it from the seed, the step and the answer's place among those of
    /// all ranks: the answer is then the same on any layout.
    pub key: u64,
}

/// An answer so far.
struct Answer<'a> {
    request: Request<'a>,
    limit: usize,
    tokens: Vec<u32>,
    is_open: bool,
}

impl<'a> Answer<'a> {
    fn new(request: Request<'a>, limit: usize) -> Self {
        Self { request, limit, tokens: Vec::new(), is_open: limit > 0 }
    }

    /// For [`Draw::run`].
    fn next_key(&self) -> [u32; 2] {
        let key = mix(self.request.key, self.tokens.len() as u64);
        [key as u32, (key >> 32) as u32]
    }

    fn push(&mut self, token: u32, sampling: &Sampling, dtype: DType) -> Result<()> {
        match (token, dtype) {
            _ if !self.is_open => return Ok(()),
            (Draw::NO_TOKEN, DType::F16) => {
                bail!("the logits are not finite in f16. Activations may pass 65504, as T5's often do: use bf16")
            }
            (Draw::NO_TOKEN, _) => bail!("the model's logits are not finite: its weights may be broken"),
            _ => self.tokens.push(token),
        }
        self.is_open = self.tokens.len() < self.limit && !sampling.stop_tokens.contains(&token);
        Ok(())
    }
}

/// Keeps ranks that need each other's shards running until the last has its answers.
#[derive(Clone, Copy)]
struct Pace<'a> {
    engine: &'a Engine,
    is_free: bool,
}

impl Pace<'_> {
    /// How often to run, if this rank needs to so often.
    fn turns(&self, own: usize) -> Result<usize> {
        if self.is_free { Ok(own) } else { Ok(self.engine.group().max(own as f64)? as usize) }
    }

    fn goes_on(&self, answers: &[Answer]) -> Result<bool> {
        Ok(self.turns(answers.iter().any(|answer| answer.is_open).into())? > 0)
    }
}

impl Model {
    /// The most likely continuation of `prompt`, without the stop token that ends it. It is [`sample`](Self::sample) for
    /// one greedy answer.
    pub fn generate(
        &self,
        engine: &Engine,
        prompt: &[u32],
        max_new_tokens: usize,
        stop_tokens: &[u32],
    ) -> Result<Vec<u32>> {
        let sampling = Sampling::greedy(max_new_tokens, stop_tokens);
        let mut answer = self.sample(engine, &[Request { prompt, key: 0 }], &sampling)?.swap_remove(0);
        answer.pop_if(|last| stop_tokens.contains(last));
        Ok(answer)
    }

    /// An answer to each request, with the stop token that ends it, if one does.
    ///
    /// Every rank must call it, each with any number of requests of its own. A rank that has its answers keeps running the
    /// model while others need its shards. A tuned decoder whose only mixer is attention writes many answers at once,
    /// unless it has `longrope`. Other models write one after another.
    pub fn sample(&self, engine: &Engine, requests: &[Request], sampling: &Sampling) -> Result<Vec<Vec<u32>>> {
        sampling.draw.check()?;
        let mut answers =
            requests.iter().map(|&own| self.begin(own, sampling.max_new_tokens)).collect::<Result<Vec<_>>>()?;
        let pace = Pace { engine, is_free: engine.keeps_weights_in_place()? };
        let batched = self.network.batched();
        let size = batched.map_or(1, |_| sampling.max_sequences.max(1));
        let (turns, mut waves) = (pace.turns(answers.len().div_ceil(size))?, answers.chunks_mut(size));
        for _ in 0..turns {
            let filler = &mut [Answer::new(Request { prompt: &[0], key: 0 }, 0)][..];
            let wave = waves.next().unwrap_or(filler);
            engine.no_grad(|| match batched {
                Some(network) => Together { network, pace, sampling }.write(wave),
                None => self.write_one(&mut wave[0], pace, sampling, |_| Ok(())),
            })?;
        }
        Ok(answers.into_iter().map(|answer| answer.tokens).collect())
    }

    /// [`sample`](Self::sample) for one answer of each rank, which `show` gets whenever it has grown.
    pub fn stream(
        &self,
        engine: &Engine,
        request: Request,
        sampling: &Sampling,
        show: impl FnMut(&[u32]) -> Result<()>,
    ) -> Result<Vec<u32>> {
        sampling.draw.check()?;
        let mut answer = self.begin(request, sampling.max_new_tokens)?;
        let pace = Pace { engine, is_free: engine.keeps_weights_in_place()? };
        engine.no_grad(|| self.write_one(&mut answer, pace, sampling, show)).map(|()| answer.tokens)
    }

    fn begin<'a>(&self, request: Request<'a>, max_new_tokens: usize) -> Result<Answer<'a>> {
        Ok(Answer::new(request, max_new_tokens.min(self.spec.longest_answer(request.prompt)?)))
    }

    fn write_one(
        &self,
        answer: &mut Answer,
        pace: Pace,
        sampling: &Sampling,
        mut show: impl FnMut(&[u32]) -> Result<()>,
    ) -> Result<()> {
        let (mut decoder, mut input) = (self.network.decoder()?, answer.request.prompt.to_vec());
        let draws = Draws::new(1, pace.engine.device())?;
        while pace.goes_on(std::slice::from_ref(answer))? {
            draws.set_keys(std::slice::from_ref(answer))?;
            draws.run(&decoder.next_logits(&input)?.unsqueeze(0)?.contiguous()?, sampling)?;
            draws.hand_out(std::slice::from_mut(answer), sampling, pace.engine.dtype())?;
            show(&answer.tokens)?;
            input = vec![answer.tokens.last().copied().unwrap_or(0)];
        }
        Ok(())
    }
}

/// Where a step finds its answers' keys and leaves their tokens.
struct Draws {
    keys: Tensor,
    chosen: Tensor,
}

impl Draws {
    fn new(answers: usize, device: &Device) -> Result<Self> {
        Ok(Self {
            keys: kernels::empty(2 * answers, DType::U32, device)?,
            chosen: kernels::empty(answers, DType::U32, device)?,
        })
    }

    fn set_keys(&self, answers: &[Answer]) -> Result<()> {
        kernels::overwrite(&self.keys, &Vec::from_iter(answers.iter().flat_map(Answer::next_key)))
    }

    fn run(&self, logits: &Tensor, sampling: &Sampling) -> Result<()> {
        sampling.draw.run(logits, &self.keys, &self.chosen)
    }

    fn hand_out(&self, answers: &mut [Answer], sampling: &Sampling, dtype: DType) -> Result<()> {
        answers
            .iter_mut()
            .zip(self.chosen.to_vec1()?)
            .try_for_each(|(answer, token)| answer.push(token, sampling, dtype))
    }
}
