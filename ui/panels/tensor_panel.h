#pragma once

#include "core/charts/tensor_plane.h"
#include "ui/panels/panel.h"
#include "ui/state/insides.h"

class QComboBox;
class QLabel;
class QToolButton;

namespace genscope::ui {

class ChartView;
class Histogram;
class PlaneControls;

/// The one viewer of any tensor. It reads a coarse picture of the whole, and then only what is in view.
class TensorPanel : public Panel {
    Q_OBJECT

public:
    explicit TensorPanel(Insides& insides);

    /// What is on view, which may be a difference. Null if nothing is.
    const std::shared_ptr<const OpenTensor>& tensor() const { return tensor_; }
    ChartView* view() const { return view_; }

Q_SIGNALS:
    void failed(const QString& message);

protected:
    void present(const Moment& moment) override;

private:
    /// What is taken from the tensor. At most one is set.
    struct Minus {
        std::optional<int64_t> branch;
        bool isStepBefore = false;
        std::shared_ptr<const OpenTensor> baseline;
        std::string file;

        bool operator==(const Minus&) const = default;
    };
    struct Subject {
        StepKey step;
        std::string path;
        Minus minus;

        bool operator==(const Subject&) const = default;
    };
    using TileKey = std::tuple<std::shared_ptr<const OpenTensor>, TensorPlane, TensorWindow>;
    using Tiles = Asked<TileKey, TensorTile>;

    void offerOthers(const Moment& moment);
    void pickOther();
    bool openSelected(const Moment& moment);
    std::shared_ptr<const TensorTile> read(Tiles& tiles, const TensorWindow& window);
    void draw(const Moment& moment);
    void showFigures();
    void say(const QString& why);
    void goToNonFinite();
    void keepAsBaseline();
    void save();

    Insides& insides_;
    QLabel* name_;
    PlaneControls* axes_;
    QComboBox* minus_;
    QToolButton* watch_;
    QToolButton* pin_;
    QToolButton* toNonFinite_;
    QWidget* controls_;
    ChartView* view_;
    Histogram* histogram_;
    QLabel* figuresText_;

    std::vector<Minus> others_;
    Minus chosen_;
    Asked<Subject, OpenTensor> opened_;
    Tiles overviews_;
    Tiles details_;
    Asked<std::shared_ptr<const OpenTensor>, TensorFigures> figures_;
    std::shared_ptr<const OpenTensor> tensor_;
    PlaneView framed_;
    std::shared_ptr<const TensorTile> overview_;
    HeatScale scale_;
    std::optional<TensorWindow> wanted_;                        // the detail that was asked for last
    std::pair<std::shared_ptr<const TensorTile>, bool> drawn_;  // and whether with text
};

}  // namespace genscope::ui
