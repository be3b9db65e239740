//! Synthetic tunes, and the features that Whisper reads of a sound.

use std::f32::consts::TAU;

use candle_core::{Device, Result, Tensor};
use candle_zero_transformers::models::whisper::{HOP_LENGTH, N_FFT, SAMPLE_RATE};

/// Of a clip, which lasts one second.
pub const FRAMES: usize = SAMPLE_RATE / HOP_LENGTH;
const BANDS: usize = 80;

/// One tone after another, of these frequencies in hertz. Each swells from silence and fades.
pub fn tune(pitches: [f32; 3]) -> Vec<f32> {
    let sample = |at: usize| {
        let time = at as f32 / SAMPLE_RATE as f32;
        let (pitch, progress) = (pitches[(time * 3.0) as usize], (time * 3.0).fract());
        let loudness = (-(progress * TAU).cos()).max(0.0).sqrt();
        loudness * (0.3 * (TAU * pitch * time).sin() + 0.1 * (2.0 * TAU * pitch * time).sin())
    };
    (0..SAMPLE_RATE).map(sample).collect()
}

/// The log-mel spectrogram, `[BANDS, FRAMES]`, of a clip that starts and ends in silence.
pub fn features(clip: Vec<f32>) -> Result<Tensor> {
    let (cpu, bins) = (&Device::Cpu, N_FFT / 2 + 1);
    let table = |shape: (usize, usize), value: &dyn Fn(usize, usize) -> f32| {
        Tensor::from_iter((0..shape.0 * shape.1).map(|at| value(at / shape.1, at % shape.1)), cpu)?.reshape(shape)
    };
    let sample = |at: usize| at.checked_sub(N_FFT / 2).and_then(|at| clip.get(at)).copied().unwrap_or(0.0);
    let angle = |turns: usize| TAU * (turns % N_FFT) as f32 / N_FFT as f32;
    let frames = table((N_FFT, FRAMES), &|at, frame| sample(frame * HOP_LENGTH + at) * (0.5 - 0.5 * angle(at).cos()))?;
    let part = |wave: fn(f32) -> f32| table((bins, N_FFT), &|bin, at| wave(angle(bin * at)))?.matmul(&frames)?.sqr();
    let power = (part(f32::cos)? + part(f32::sin)?)?;
    let filters = table((BANDS, bins), &|band, bin| filter(band, (bin * SAMPLE_RATE / N_FFT) as f32))?;
    let levels = (filters.matmul(&power)?.maximum(1e-10)?.log()? / std::f64::consts::LN_10)?;
    (levels.broadcast_maximum(&(levels.max_all()? - 8.0)?)? + 4.0)? / 4.0
}

/// A triangle of area 1 on Slaney's mel scale, which is linear up to 1 kHz and logarithmic from there to 8 kHz.
fn filter(band: usize, hertz: f32) -> f32 {
    let step = 6.4f32.ln() / 27.0;
    let [low, peak, high] = [band, band + 1, band + 2].map(|edge| {
        let mel = (15.0 + 8f32.ln() / step) * edge as f32 / (BANDS + 1) as f32;
        if mel < 15.0 { mel * 200.0 / 3.0 } else { 1000.0 * ((mel - 15.0) * step).exp() }
    });
    ((hertz - low) / (peak - low)).min((high - hertz) / (high - peak)).max(0.0) * 2.0 / (high - low)
}
