//! The changes that can be made to a conversation. Each touches only the messages that have its fault.

use std::collections::BTreeSet;

use super::{calls, roles, tools};
use crate::Conversation;

/// In the order in which they are applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Repair {
    DeveloperAsSystem,
    /// The system messages at the start become one.
    JoinSystems,
    /// It keeps its place, so that the prompt before it stays cached.
    LateSystemAsUser,
    /// Tools get the optional fields that they lack.
    FillTools,
    /// Each schema gets one type and no references. What else it says moves to its description.
    PlainSchemas,
    /// For a template with no place for tools: the system message lists them, and says how to call one.
    ToolsAsText,
    /// Phi-4-mini reads them from a field of the system message.
    ToolsOnSystem,
    /// FireFunction reads them from a variable, and wants the date in another.
    ToolsAsVariable,
    SystemFirst,
    SystemAsUser,
    /// Results that do not follow their call.
    StrayResultsAsUser,
    DropReasoning,
    /// Text beside calls becomes a message of its own,
    ContentBeforeCalls,
    /// or does so only once the turn is over,
    ContentBeforePastCalls,
    /// or joins the reasoning,
    ContentIntoReasoning,
    /// or the first result.
    ContentIntoResult,
    /// Parallel calls become turns of one call and its result.
    OneCallEach,
    /// Mistral's nine letters and digits.
    ShortIds,
    /// Kimi's `functions.NAME:INDEX`.
    NamingIds,
    CallsAsText,
    ResultsAsUser,
    /// Of the assistant's messages.
    DropEmpty,
    /// A short answer between a result and a user's message.
    AnswerAfterResults,
    /// Neighbours with the same role become one message.
    JoinRepeats,
    UserFirst,
    /// Each answer gets a field for reasoning, if only an empty one.
    FillReasoning,
    ArgumentsAsString,
    /// `null` for the content of a message that has only calls.
    NullBesideCalls,
    ContentAsParts,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Repairs(BTreeSet<Repair>);

impl Repairs {
    pub fn with<'a>(&self, more: impl IntoIterator<Item = &'a Repair>) -> Repairs {
        let mut all = self.clone();
        all.0.extend(more);
        all
    }

    pub fn iter(&self) -> impl Iterator<Item = &Repair> {
        self.0.iter()
    }

    pub fn apply(&self, mut conversation: Conversation) -> Conversation {
        let Conversation { messages, tools, variables, .. } = &mut conversation;
        for repair in &self.0 {
            match repair {
                Repair::DeveloperAsSystem => roles::developer_as_system(messages),
                Repair::JoinSystems => roles::join_systems(messages),
                Repair::LateSystemAsUser => roles::late_system_as_user(messages),
                Repair::FillTools => tools.iter_mut().for_each(tools::fill),
                Repair::PlainSchemas => tools.iter_mut().for_each(tools::make_plain),
                Repair::ToolsAsText => tools::as_text(messages, &std::mem::take(tools)),
                Repair::ToolsOnSystem => tools::on_system(messages, tools),
                Repair::ToolsAsVariable => tools::as_variable(variables, tools),
                Repair::FillReasoning => messages.iter_mut().for_each(roles::fill_reasoning),
                Repair::SystemFirst => _ = roles::system(messages),
                Repair::SystemAsUser => roles::system_as_user(messages),
                Repair::StrayResultsAsUser => calls::stray_results_as_user(messages),
                Repair::DropReasoning => messages.iter_mut().for_each(roles::drop_reasoning),
                Repair::ContentBeforeCalls => calls::content_before(messages, false),
                Repair::ContentBeforePastCalls => calls::content_before(messages, true),
                Repair::ContentIntoReasoning => messages.iter_mut().for_each(calls::content_into_reasoning),
                Repair::ContentIntoResult => calls::content_into_result(messages),
                Repair::OneCallEach => calls::one_each(messages),
                Repair::ShortIds => calls::rename_ids(messages, |index, _| format!("call{index:05}")),
                Repair::NamingIds => calls::rename_ids(messages, |index, name| format!("functions.{name}:{index}")),
                Repair::CallsAsText => messages.iter_mut().for_each(calls::as_text),
                Repair::ResultsAsUser => messages.iter_mut().for_each(calls::result_as_user),
                Repair::DropEmpty => roles::drop_empty(messages),
                Repair::AnswerAfterResults => roles::answer_after_results(messages),
                Repair::JoinRepeats => roles::join_repeats(messages),
                Repair::UserFirst => roles::user_first(messages),
                Repair::ArgumentsAsString => messages.iter_mut().for_each(calls::arguments_as_string),
                Repair::NullBesideCalls => messages.iter_mut().for_each(calls::null_beside),
                Repair::ContentAsParts => messages.iter_mut().for_each(roles::content_as_parts),
            }
        }
        conversation
    }
}
