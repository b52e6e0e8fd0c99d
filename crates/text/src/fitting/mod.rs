//! Fits a conversation to its template. Templates refuse, or silently drop, much that the APIs allow: a late system
//! message, two user messages in a row, text beside a call. What one accepts is found by rendering it.

mod calls;
mod probes;
mod repair;
mod roles;
mod tools;
mod trial;

use std::sync::OnceLock;

use serde_json::Value as Json;

use self::repair::{Repair, Repairs};
use self::trial::Verdict;
use crate::error::{Error, Result};
use crate::{Conversation, Language, Template};

/// From the least to the most, as any API or template spells them.
const EFFORTS: [&str; 8] = ["no_think", "none", "minimal", "low", "medium", "high", "xhigh", "max"];
/// For a template that fails on a tool's schema. Each adds to those before.
const TOOL_FALLBACKS: [&[Repair]; 4] = [&[], &[Repair::FillTools], &[Repair::PlainSchemas], &[Repair::ToolsAsText]];
/// For a conversation of a kind that no probe has. Each adds to those before.
const FALLBACKS: [&[Repair]; 4] = {
    use Repair::*;
    [
        &[DeveloperAsSystem, StrayResultsAsUser, JoinSystems, LateSystemAsUser],
        &[DropEmpty, AnswerAfterResults, JoinRepeats, UserFirst],
        &[CallsAsText, ResultsAsUser],
        &[DropReasoning, SystemAsUser],
    ]
};

/// A model's chat template, and what it has been found to need.
pub struct ChatFormat {
    pub source: String,
    language: Language,
    /// A template that does not compile fails chats, and leaves plain completion working.
    prepared: OnceLock<std::result::Result<Prepared, String>>,
}

struct Prepared {
    template: Template,
    repairs: Repairs,
}

impl ChatFormat {
    pub fn new(source: &str, language: Language) -> ChatFormat {
        ChatFormat { source: source.into(), language, prepared: OnceLock::new() }
    }

    /// One whose every chat fails, for this reason.
    pub(crate) fn unusable(reason: String) -> ChatFormat {
        ChatFormat { source: String::new(), language: Language::Jinja, prepared: OnceLock::from(Err(reason)) }
    }

    /// Compiles and probes it, once.
    pub fn template(&self) -> Result<&Template> {
        Ok(&self.prepared()?.template)
    }

    fn prepared(&self) -> Result<&Prepared> {
        let prepare = || match Template::new(&self.source, self.language) {
            Ok(template) => Ok(Prepared { repairs: probes::needed_repairs(&template), template }),
            Err(Error::Template(cause)) => Err(cause),
            Err(other) => Err(other.to_string()),
        };
        self.prepared.get_or_init(prepare).as_ref().map_err(|cause| Error::Template(cause.clone()))
    }

    /// The conversation with the fewest changes that let the template show all of its text. Failing that, with the
    /// fewest that let it render. Failing that too, the template's error is about what was sent.
    pub fn fit(&self, mut conversation: Conversation) -> Result<Conversation> {
        let Prepared { template, repairs } = self.prepared()?;
        fit_thinking(template, repairs, &mut conversation)?;
        let of_tools = tool_repairs(template, repairs, &conversation)?;
        let mut candidates = vec![of_tools.clone(), repairs.with(of_tools.iter())];
        for more in FALLBACKS {
            candidates.push(candidates[candidates.len() - 1].with(more));
        }
        candidates.dedup();
        let mut best = (Verdict::Refused, Repairs::default());
        for candidate in candidates {
            let verdict = trial::run(template, &conversation, &candidate)?;
            if verdict > best.0 {
                best = (verdict, candidate);
            }
            if verdict == Verdict::Whole {
                break;
            }
        }
        Ok(best.1.apply(conversation))
    }
}

/// The same settings and tools, with one question.
fn opening(conversation: &Conversation, tools: &[Json]) -> Conversation {
    Conversation {
        messages: vec![probes::user()],
        tools: tools.into(),
        thinking: conversation.thinking,
        reasoning_effort: conversation.reasoning_effort.clone(),
        variables: conversation.variables.clone(),
        continues: false,
    }
}

/// They depend on the tools alone, so the start of a chat's prompt stays the same from turn to turn.
fn tool_repairs(template: &Template, probed: &Repairs, conversation: &Conversation) -> Result<Repairs> {
    let (opening, mut repairs) = (opening(conversation, &conversation.tools), Repairs::default());
    let shows_tools =
        |repairs: &Repairs| trial::run(template, &opening, repairs).map(|verdict| verdict == Verdict::Whole);
    if opening.tools.is_empty() {
        return Ok(repairs);
    }
    for more in TOOL_FALLBACKS {
        // Text can carry any schema as it is.
        repairs = if more == [Repair::ToolsAsText] { Repairs::default() } else { repairs }.with(more);
        for candidate in [repairs.clone(), probed.with(repairs.iter())] {
            if shows_tools(&candidate)? {
                return Ok(candidate);
            }
        }
    }
    Ok(Repairs::default())
}

/// An effort that the template refuses becomes the nearest that it takes, and a switch that it refuses is left out.
fn fit_thinking(template: &Template, repairs: &Repairs, conversation: &mut Conversation) -> Result<()> {
    let (thinking, wanted) = (conversation.thinking, conversation.reasoning_effort.as_deref());
    if thinking.is_none() && wanted.is_none() {
        return Ok(());
    }
    let rank = EFFORTS.iter().position(|known| wanted.is_some_and(|wanted| known.eq_ignore_ascii_case(wanted)));
    let mut others =
        Vec::from_iter(rank.into_iter().flat_map(|rank| (0..EFFORTS.len()).map(move |other| (rank, other))));
    // Of two that are as near, the greater.
    others.sort_by_key(|&(rank, other)| (rank.abs_diff(other), other < rank));
    let efforts = [wanted].into_iter().chain(others.iter().map(|&(_, other)| Some(EFFORTS[other]))).chain([None]);
    let efforts = Vec::from_iter(efforts.map(|effort| effort.map(String::from)));
    let mut opening = opening(conversation, &[]);
    for switch in [thinking, None] {
        for effort in &efforts {
            (opening.thinking, opening.reasoning_effort) = (switch, effort.clone());
            if trial::run(template, &opening, repairs)? != Verdict::Refused {
                (conversation.thinking, conversation.reasoning_effort) = (switch, opening.reasoning_effort);
                return Ok(());
            }
        }
    }
    Ok(())
}
