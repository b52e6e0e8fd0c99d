//! Chooses a token from logits.

use vkinfer_model::Shortlist;

use super::{Advice, Filters, Sampling};
use crate::{Error, ErrorKind, Result};

/// The repeat penalty looks back this many tokens.
const PENALTY_WINDOW: usize = 64;

pub(crate) fn check_finite(logits: &[f32]) -> Result<()> {
    // Folded without stopping early, so that it vectorises.
    if logits.iter().fold(true, |finite, logit| finite & logit.is_finite()) {
        return Ok(());
    }
    let causes = "the file may be damaged, or a driver faulty; --device cpu tells which";
    Err(Error::new(ErrorKind::Device, format!("the model produced logits that are not finite: {causes}")))
}

pub(crate) struct Sampler {
    pub settings: Sampling,
    filters: Filters,
    suppressed: Vec<u32>,
    rng: fastrand::Rng,
}

impl Sampler {
    pub fn new(settings: &Sampling, advice: &Advice) -> Result<Sampler> {
        settings.validate()?;
        Ok(Sampler {
            settings: settings.clone(),
            filters: settings.over(advice.filters),
            suppressed: advice.suppressed.clone(),
            rng: settings.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed),
        })
    }

    /// The tokens that survive top-k; 0 for all.
    fn kept(&self) -> usize {
        if self.filters.temperature == 0.0 { 1 } else { self.filters.top_k }
    }

    /// How many of the largest logits are enough for [`Sampler::sample_shortlist`], if any number is.
    pub fn top(&self) -> Option<usize> {
        // A penalty may push every recent token out of the top. A reward may bring any token into it.
        let penalty = self.filters.repeat_penalty;
        (self.kept() > 0 && penalty >= 1.0)
            .then(|| self.kept().saturating_add(self.suppressed.len() + if penalty > 1.0 { PENALTY_WINDOW } else { 0 }))
    }

    fn penalise(&self, logit: &mut f32) {
        let penalty = self.filters.repeat_penalty;
        *logit = if *logit > 0.0 { *logit / penalty } else { (*logit * penalty).max(f32::MIN) };
    }

    pub fn sample(&mut self, logits: &mut [f32], history: &[u32]) -> Result<u32> {
        check_finite(logits)?;
        recent(history).into_iter().for_each(|token| self.penalise(&mut logits[token as usize]));
        self.suppressed
            .iter()
            .for_each(|&token| logits.get_mut(token as usize).into_iter().for_each(|logit| *logit = f32::MIN));
        Ok(self.draw(likeliest(logits, self.kept())))
    }

    /// Chooses what [`Sampler::sample`] would, from a shortlist of [`Sampler::top`].
    pub fn sample_shortlist(&mut self, mut candidates: Shortlist, history: &[u32]) -> Result<u32> {
        check_finite(&candidates.iter().map(|&(_, logit)| logit).collect::<Vec<_>>())?;
        let recent = recent(history);
        let repeated = candidates.iter_mut().filter(|(token, _)| recent.binary_search(token).is_ok());
        repeated.for_each(|(_, logit)| self.penalise(logit));
        let banned = candidates.iter_mut().filter(|(token, _)| self.suppressed.binary_search(token).is_ok());
        banned.for_each(|(_, logit)| *logit = f32::MIN);
        candidates.sort_unstable_by(best_first);
        candidates.truncate(self.kept());
        Ok(self.draw(candidates))
    }

    /// `candidates` are best first, and not empty.
    fn draw(&mut self, mut candidates: Shortlist) -> u32 {
        let Filters { top_p, min_p, temperature, .. } = self.filters;
        let (best, top) = candidates[0];
        let weight = |logit: f32, temperature: f32| f64::from((logit - top) / temperature).exp();
        let mut wanted = f64::from(top_p) * candidates.iter().map(|&(_, logit)| weight(logit, 1.0)).sum::<f64>();
        candidates.retain(|&(_, logit)| {
            let keep = wanted > 0.0 && weight(logit, 1.0) >= f64::from(min_p);
            wanted -= weight(logit, 1.0);
            keep
        });
        if candidates.len() <= 1 {
            return best;
        }
        let mut point = self.rng.f64() * candidates.iter().map(|&(_, logit)| weight(logit, temperature)).sum::<f64>();
        let chosen = candidates.into_iter().find(|&(_, logit)| {
            point -= weight(logit, temperature);
            point < 0.0
        });
        chosen.map_or(best, |(token, _)| token)
    }
}

/// The tokens that the repeat penalty applies to, in order of id.
fn recent(history: &[u32]) -> Vec<u32> {
    let mut recent = history[history.len().saturating_sub(PENALTY_WINDOW)..].to_vec();
    recent.sort_unstable();
    recent.dedup();
    recent
}

/// Of equal logits the lower id comes first.
fn best_first(a: &(u32, f32), b: &(u32, f32)) -> std::cmp::Ordering {
    b.1.total_cmp(&a.1).then(a.0.cmp(&b.0))
}

/// The best `count` tokens, or all for 0, best first.
fn likeliest(logits: &[f32], count: usize) -> Shortlist {
    let count = if count == 0 { logits.len() } else { count.min(logits.len()) };
    let (mut kept, mut threshold) = (Vec::new(), f32::NEG_INFINITY);
    for (token, &logit) in (0..).zip(logits) {
        if logit > threshold {
            kept.push((token, logit));
            if kept.len() == 2 * count {
                threshold = kept.select_nth_unstable_by(count - 1, best_first).1.1;
                kept.truncate(count);
            }
        }
    }
    kept.sort_unstable_by(best_first);
    kept.truncate(count);
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sampler(settings: Sampling) -> Sampler {
        Sampler::new(&settings, &Advice { filters: Filters::DEFAULT, suppressed: Vec::new() }).unwrap()
    }

    #[test]
    fn a_suppressed_token_is_never_chosen() {
        let mut writer = vkinfer_gguf::Writer::default();
        writer.set("tokenizer.ggml.suppress_tokens", vkinfer_gguf::Entry::Integers(vec![2, 0, -1, 99]));
        let advice = Advice::of(&vkinfer_gguf::Gguf::from_bytes(writer.header().0).unwrap());
        let (mut sampler, mut logits) =
            (Sampler::new(&Sampling::greedy(), &advice).unwrap(), [9.0, 1.0, 8.0, 0.0, 0.5]);
        let shortlist = likeliest(&logits, sampler.top().unwrap());
        assert_eq!(
            [sampler.sample_shortlist(shortlist, &[]).unwrap(), sampler.sample(&mut logits, &[]).unwrap()],
            [1, 1]
        );
    }

    /// How often each of four tokens, with probabilities 0.1, 0.4, 0.2 and 0.3, is drawn.
    fn shares(settings: Sampling, history: &[u32]) -> [f64; 4] {
        let (mut sampler, mut shares) = (sampler(settings.seed(1)), [0.0; 4]);
        for _ in 0..20_000 {
            shares[sampler.sample(&mut [0.1f32, 0.4, 0.2, 0.3].map(f32::ln), history).unwrap() as usize] +=
                1.0 / 20_000.0;
        }
        shares
    }

    #[test]
    fn each_filter_gives_its_distribution() {
        let plain = || Sampling::new().temperature(1.0).top_k(0).top_p(1.0).min_p(0.0);
        let cases = [
            (plain(), [0.1, 0.4, 0.2, 0.3]),
            (plain().top_k(2), [0.0, 4.0, 0.0, 3.0]),
            (plain().top_p(0.75), [0.0, 4.0, 2.0, 3.0]),
            (plain().top_p(0.0), [0.0, 1.0, 0.0, 0.0]),
            (plain().min_p(0.6), [0.0, 4.0, 0.0, 3.0]),
            (plain().temperature(0.5), [1.0, 16.0, 4.0, 9.0]),
            (plain().repeat_penalty(2.0), [0.1, 0.16, 0.2, 0.3]),
            (Sampling::greedy(), [0.0, 1.0, 0.0, 0.0]),
            (Sampling::greedy().repeat_penalty(2.0), [0.0, 0.0, 0.0, 1.0]),
        ];
        for (settings, weights) in cases {
            let (found, total) = (shares(settings.clone(), &[1, 1]), weights.iter().sum::<f64>());
            let close = |(found, weight): (&f64, f64)| {
                (found - weight / total).abs() < if weight == 0.0 { 1e-9 } else { 0.012 }
            };
            assert!(found.iter().zip(weights).all(close), "{settings:?}: {found:?}");
        }
    }

    #[test]
    fn the_likeliest_are_those_that_sorting_finds() {
        let mut rng = fastrand::Rng::with_seed(2);
        for count in [1, 2, 7, 40, 500, 501] {
            let logits: Vec<f32> = (0..500).map(|_| f32::from(rng.u8(..50))).collect();
            let mut sorted: Vec<_> = (0..).zip(logits.clone()).collect();
            sorted.sort_by(|a, b| b.1.total_cmp(&a.1));
            assert_eq!(likeliest(&logits, count), sorted[..count.min(500)]);
        }
    }

    #[test]
    fn a_shortlist_gives_the_token_that_all_the_logits_give() {
        let mut rng = fastrand::Rng::with_seed(3);
        let flat = || Sampling::new().temperature(5.0).top_p(1.0).min_p(0.0);
        for settings in [Sampling::greedy(), Sampling::greedy().repeat_penalty(9.0), flat(), flat().repeat_penalty(9.0)]
        {
            let [mut whole, mut short] = [(); 2].map(|()| sampler(settings.clone().seed(1)));
            for _ in 0..200 {
                let mut logits: Vec<f32> = (0..500).map(|_| 4.0 * rng.f32()).collect();
                let history: Vec<_> = likeliest(&logits, PENALTY_WINDOW).iter().map(|&(token, _)| token).collect();
                let mut list = likeliest(&logits, short.top().unwrap());
                rng.shuffle(&mut list);
                assert_eq!(
                    short.sample_shortlist(list, &history).unwrap(),
                    whole.sample(&mut logits, &history).unwrap()
                );
            }
        }
        for needs_all in [Sampling::new().top_k(0), Sampling::new().repeat_penalty(0.5)] {
            assert_eq!(sampler(needs_all).top(), None);
        }
    }

    #[test]
    fn nothing_is_sampled_from_a_nan_or_with_a_bad_setting() {
        assert!(sampler(Sampling::greedy()).sample(&mut [1.0, f32::NAN], &[]).is_err());
        assert!(sampler(Sampling::greedy()).sample_shortlist(vec![(0, f32::NAN)], &[]).is_err());
        for bad in
            [Sampling::new().top_p(1.5), Sampling::new().temperature(f32::NAN), Sampling::new().repeat_penalty(0.0)]
        {
            assert_eq!(bad.validate().unwrap_err().kind(), ErrorKind::InvalidInput);
        }
    }
}
